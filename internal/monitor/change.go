package monitor

import (
	"cmp"
	"context"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/host"
)

// job is a change to a GPU. It takes its turn in the GPU's lane, and so comes before any that is
// asked for later, even if its caller has given up.
type job struct {
	change func(context.Context, *lane) error
	done   chan error
}

// CreateInstance creates a MIG device, and returns when the state shows it.
func (m *Monitor) CreateInstance(ctx context.Context, address gpu.Address, placement gpu.Instance) error {
	return m.submit(ctx, address, func(ctx context.Context, l *lane) error {
		return l.repartition(ctx, func() (struct{}, error) { return l.session.worker.CreateInstance(ctx, l.index, placement) })
	})
}

// DestroyInstance destroys a MIG device, if it exists, and returns when the state shows that.
func (m *Monitor) DestroyInstance(ctx context.Context, address gpu.Address, placement gpu.Instance) error {
	return m.submit(ctx, address, func(ctx context.Context, l *lane) error {
		return l.repartition(ctx, func() (struct{}, error) { return l.session.worker.DestroyInstance(ctx, l.index, placement) })
	})
}

// SetTimeSlice sets the time slice of a GPU.
func (m *Monitor) SetTimeSlice(ctx context.Context, address gpu.Address, level int) error {
	return m.submit(ctx, address, func(ctx context.Context, l *lane) error {
		return host.SetTimeSlice(ctx, l.session.driver.Root, l.view().subject.UUID, level)
	})
}

// submit fails at once if the GPU cannot be reached, as during maintenance.
func (m *Monitor) submit(ctx context.Context, address gpu.Address, change func(context.Context, *lane) error) error {
	unchanged := func(reason string) error { return &gpu.Error{Class: gpu.Unchanged, Message: reason} }
	s := m.session.Load()
	if s == nil {
		return unchanged(cmp.Or(m.state.Snapshot().NoNVML, "NVML is not open"))
	}
	l := s.lane(address)
	if l == nil || l.view().trouble.Kind != "" {
		return unchanged("the GPU does not answer NVML")
	}

	j := job{change, make(chan error, 1)}
	select {
	case <-ctx.Done():
		return unchanged("the GPU is busy with an earlier NVML call")
	case <-l.stopped:
		return unchanged("NVML was closed")
	case l.jobs <- j:
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case err := <-j.done:
		return err
	}
}

// repartition makes a call that changes the MIG layout, and describes the GPU again.
func (l *lane) repartition(ctx context.Context, call func() (struct{}, error)) error {
	_, err := patiently(ctx, l.session, l.index, call, l.late)
	if describeErr := l.describe(ctx); describeErr != nil {
		l.prompt()
		return cmp.Or(err, describeErr)
	}
	g, _ := l.session.monitor.state.Snapshot().GPU(l.card.Address)
	l.offer(ctx, g.Unwatched)
	return cmp.Or(err, ctx.Err())
}
