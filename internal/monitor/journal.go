package monitor

import (
	"context"
	"slices"
	"strconv"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/pkg/api"
)

// journal writes the log from which an incident can be explained later: one line for each change,
// and a count in place of repeats.
type journal struct {
	last *state.Snapshot
	// seen counts each error code by source, since two sources often report the same error.
	seen map[errorKey]map[health.Source]int
}

type errorKey struct {
	address gpu.Address
	kind    health.Kind
	code    int
}

func (j *journal) record(logger klog.Logger, now *state.Snapshot, mode state.Mode, counters Counters) {
	before := j.last
	j.last = now
	starting := before == nil
	if starting {
		before = &state.Snapshot{}
	}
	if now.Changed == before.Changed {
		return
	}
	switch now.NoKernelLog {
	case before.NoKernelLog:
	case "":
		logger.Info("The kernel log is being read")
	default:
		logger.Info("Cannot read the kernel log, so only NVML reports XIDs", "reason", now.NoKernelLog)
	}
	logMaintenance(logger, before.Maintenance, now)
	for _, g := range now.GPUs {
		was, _ := before.GPU(g.Address)
		logger := logger.WithValues("device", g.Label(), "uuid", g.UUID)
		switch g.Unwatched {
		case was.Unwatched:
		case "":
			logger.Info("GPU events are being watched")
		default:
			logger.Info("GPU events cannot be watched, so probes and the kernel log stand in", "reason", g.Unwatched)
		}
		logHolds(logger, was.Orders.Holds, g.Orders.Holds)
		if len(g.Orders.Clear) > 0 && !slices.Equal(g.Orders.Clear, was.Orders.Clear) && !starting {
			logger.Info("An operator says that faults are over", "ids", g.Orders.Clear)
		}
		if mode != state.Off {
			logVerdict(logger, was, g)
		}
		if g.Fenced() && !was.Fenced() && !starting {
			counters.CountFence(g.Label(), g.Fences[0].Fault.Kind)
		}
	}
}

func logMaintenance(logger klog.Logger, was state.Maintenance, now *state.Snapshot) {
	switch is := now.Maintenance; {
	case is.Active() && (!is.Until.Equal(was.Until) || len(is.GPUs) > len(was.GPUs)):
		var names []string
		for _, g := range now.GPUs {
			if _, named := is.GPUs[g.Address]; named {
				names = append(names, g.Label())
			}
		}
		logger.Info("Maintenance started", "gpus", names, "until", is.Until.Round(time.Second))
	case is.Active() || !was.Active():
	case time.Now().Before(was.Until):
		logger.Info("Maintenance is over")
	default:
		logger.Info("Maintenance expired")
	}
}

func logHolds(logger klog.Logger, was, is []state.Hold) {
	for _, hold := range is {
		if !hold.Expired && !slices.ContainsFunc(was, hold.Is) {
			logger.Info("GPU held", "hold", hold.Name, "kind", hold.Kind,
				"reason", api.PlainText(hold.Reason, state.MaxReason), "by", api.PlainText(hold.By, state.MaxAuthor))
		}
	}
	for _, hold := range was {
		if i := slices.IndexFunc(is, hold.Is); !hold.Expired && (i < 0 || is[i].Expired) {
			logger.Info("GPU hold lifted", "hold", hold.Name, "kind", hold.Kind, "expired", i >= 0)
		}
	}
}

func logVerdict(logger klog.Logger, was, g state.GPU) {
	why := g.Status.Explain()
	discovering := was.Card == nil && was.Status.Verdict != health.Unhealthy
	switch verdict := g.Status.Verdict; {
	case verdict == was.Status.Verdict:
		logFurtherFaults(logger, was, g)
	case verdict == health.Unhealthy && !g.Fenced():
		logger.Info("GPU unhealthy, and left in service because health is only observed", faultValues(g.Status.Faults[0])...)
	case verdict == health.Unhealthy:
		logger.Info("GPU fenced", faultValues(g.Status.Faults[0])...)
	case was.Status.Verdict == health.Unhealthy:
		lifted := was.Status.Faults[0]
		logger.Info("GPU back in service", "health", verdict, "lifted", lifted.Explain().Cause, "since", lifted.Since.Round(0),
			"sightings", lifted.Count, "returns", g.Health.Returns)
	case verdict == health.Degraded:
		logger.Info("GPU degraded", faultValues(g.Status.Faults[0])...)
	case discovering:
	case verdict == health.Unknown:
		logger.Info("GPU health unknown", "cause", why.Cause)
	default:
		logger.Info("GPU healthy", "was", was.Status.Verdict)
	}
}

func logFurtherFaults(logger klog.Logger, was, g state.GPU) {
	for _, f := range g.Status.Faults {
		i := slices.IndexFunc(was.Status.Faults, func(old health.Fault) bool {
			return old.Is(f) && old.Fences == f.Fences
		})
		if i < 0 {
			logger.Info("GPU has a further fault", faultValues(f)...)
		} else if !f.PassingSince.IsZero() && was.Status.Faults[i].PassingSince.IsZero() {
			logger.Info("GPU looks repaired, and waits because it has failed before", "cause", f.Explain().Cause, "returns", g.Health.Returns)
		}
	}
}

func faultValues(f health.Fault) []any {
	why := f.Explain()
	values := []any{"source", f.Source, "kind", f.Kind}
	if f.Kind == health.KindXID {
		values = append(values, "xid", f.Code)
	}
	return append(values, "cause", why.Cause, "remedy", why.Remedy, "clearedBy", why.ClearedBy)
}

// count counts an XID or SXid. It logs the first that leaves no fault, and then each tenfold rise.
func (m *Monitor) count(ctx context.Context, o health.Observation) {
	logger, faults := klog.FromContext(ctx), m.node.Health.Faults
	if o.Kind == health.KindXID {
		slot := m.node.Slot(o.Address)
		m.counters.CountXID(slot.Label(), o.Code, o.Source, o.Count)
		logger = logger.WithValues("device", slot.Label(), "uuid", slot.UUID, "xid", o.Code, "meaning", health.Lookup(o.Code).Meaning)
		faults = slot.Health.Faults
	} else {
		logger = logger.WithValues("sxid", o.Code)
	}
	before, after := m.journal.add(errorKey{o.Address, o.Kind, o.Code}, o.Source, o.Count)
	isFault := slices.ContainsFunc(faults, func(f health.Fault) bool { return f.Kind == o.Kind && f.Code == o.Code })
	if len(strconv.Itoa(after)) > len(strconv.Itoa(before)) {
		logger.Info("Error repeats", "source", o.Source, "count", after)
	} else if before == 0 && !isFault {
		logger.Info("Error reported, which by itself does not fence", "source", o.Source, "count", after)
	}
}

// add returns the highest count of any source, before and after it has added to one.
func (j *journal) add(key errorKey, source health.Source, count int) (before, after int) {
	if j.seen == nil {
		j.seen = map[errorKey]map[health.Source]int{}
	}
	if j.seen[key] == nil {
		j.seen[key] = map[health.Source]int{}
	}
	for _, n := range j.seen[key] {
		before = max(before, n)
	}
	j.seen[key][source] += count
	return before, max(before, j.seen[key][source])
}
