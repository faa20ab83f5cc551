package monitor

import (
	"context"
	"slices"
	"strconv"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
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

func (j *journal) record(logger klog.Logger, now *state.Snapshot, mode state.Mode) {
	before := j.last
	j.last = now
	if before == nil {
		before = &state.Snapshot{}
	}
	if now.Changed == before.Changed {
		return
	}
	switch {
	case now.NoKernelLog == before.NoKernelLog:
	case now.NoKernelLog == "":
		logger.Info("The kernel log is being read")
	default:
		logger.Info("Cannot read the kernel log, so only NVML reports XIDs", "reason", now.NoKernelLog)
	}
	for _, g := range now.GPUs {
		was, _ := before.GPU(g.Address)
		logger := logger.WithValues("device", g.Label(), "uuid", g.UUID)
		switch {
		case g.Unwatched == was.Unwatched:
		case g.Unwatched == "":
			logger.Info("GPU events are being watched")
		default:
			logger.Info("GPU events cannot be watched, so probes and the kernel log stand in", "reason", g.Unwatched)
		}
		if mode != state.Off {
			logVerdict(logger, was, g, mode)
		}
	}
}

func logVerdict(logger klog.Logger, was, g state.GPU, mode state.Mode) {
	why := g.Status.Explain()
	discovering := was.Card == nil && was.Status.Verdict != health.Unhealthy
	switch verdict := g.Status.Verdict; {
	case verdict == was.Status.Verdict:
		logFurtherFaults(logger, was, g)
	case verdict == health.Unhealthy && mode == state.Observe:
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
			return old.Kind == f.Kind && old.Code == f.Code && old.Scope == f.Scope && old.Fences == f.Fences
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
