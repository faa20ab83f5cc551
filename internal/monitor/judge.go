package monitor

import (
	"context"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

// receive judges a batch and commits the result. One fault is often reported several times within a
// millisecond, and whatever can wait then lets the write of the slices go first.
func (m *Monitor) receive(ctx context.Context, batch *health.Batch) {
	observations := batch.Observations()
	urgent := len(observations) == 0 || slices.ContainsFunc(observations, func(o health.Observation) bool { return !m.isAftershock(o) })
	m.judge(ctx, batch)
	m.unsaved = m.unsaved || !m.store.canReplay(observations)
	switch {
	case !urgent:
		m.commitSoon()
	case !m.unsaved:
		m.update(ctx)
		m.commitSoon()
	default:
		m.commit(ctx)
	}
}

// isAftershock reports whether o is an error on a GPU that is already Unhealthy as a whole.
func (m *Monitor) isAftershock(o health.Observation) bool {
	return isError(o) && o.Address != "" && slices.ContainsFunc(m.node.Slot(o.Address).Health.Faults, func(f health.Fault) bool {
		return f.Fences && f.Scope.Level == gpu.WholeGPU
	})
}

// isError reports whether the driver announced o, as opposed to our having asked.
func isError(o health.Observation) bool {
	return o.Source == health.SourceEvent || o.Source == health.SourceKernelLog
}

func (m *Monitor) judgeUnread(ctx context.Context) {
	select {
	case batch := <-m.channel.Batches():
		m.judge(ctx, batch)
	default:
	}
}

func (m *Monitor) judge(ctx context.Context, batch *health.Batch) {
	m.noticeReboot(ctx)
	for _, o := range batch.Observations() {
		if m.state.Mode() == state.Off && (o.Kind != health.KindBlind || o.Address != "") {
			continue
		}
		if (o.Kind == health.KindLost || o.Kind == health.KindMissing) && m.config.Sysfs.PassedThrough(o.Address) {
			continue // NVML has noticed before the next scan of the bus.
		}
		// An NVSwitch serves every GPU, so only its fatal errors are held against them.
		if o.Kind != health.KindSXid || o.Fatal {
			m.node.Judge(m.policy, o)
		}
		if o.Kind == health.KindXID && o.Detail != detailNoXID || o.Kind == health.KindSXid {
			m.count(ctx, o)
		}
		if m.isAftershock(o) {
			time.AfterFunc(state.HeadStart, func() { m.prompt(o.Address) }) // The probe can only add detail.
		} else if isError(o) {
			m.prompt(o.Address)
		}
	}
	if batch.Cursor != nil {
		m.store.cursor = batch.Cursor
	}
}

// noticeReboot matters where a process outlives a boot, as on a simulated or a restored machine.
func (m *Monitor) noticeReboot(ctx context.Context) {
	if bootID, err := m.config.Procfs.BootID(); err == nil && bootID != "" && bootID != m.node.BootID {
		m.store.reboot(ctx, &m.node, bootID)
	}
}

// commit saves before it publishes, so that no verdict that anyone has seen is lost in a kill.
func (m *Monitor) commit(ctx context.Context) {
	m.tendAt = m.node.Tend(time.Now(), m.state.Mode())
	m.store.save(ctx, &m.node, essentials)
	m.unsaved = false
	m.update(ctx)
}

// commitSoon has the loop commit once the slices have had their head start.
func (m *Monitor) commitSoon() {
	if at := time.Now().Add(state.HeadStart); m.tendAt.IsZero() || at.Before(m.tendAt) {
		m.tendAt = at
	}
}

func (m *Monitor) update(ctx context.Context) {
	m.state.Update(&m.node)
	m.journal.record(klog.FromContext(ctx), m.state.Snapshot(), m.state.Mode(), m.counters)
}
