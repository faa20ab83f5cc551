package monitor

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/state"
)

const (
	maxMaintenance = 24 * time.Hour
	// maintenanceWait bounds the wait for handles to close, and for the probes afterwards.
	maintenanceWait = 15 * time.Second
)

// StartMaintenance closes NVML for the given time, or extends that time, and fences the named
// GPUs. It returns when no handle is open any more.
func (m *Monitor) StartMaintenance(ctx context.Context, names []string, duration time.Duration) error {
	if duration <= 0 || duration > maxMaintenance {
		return fmt.Errorf("maintenance must last more than 0s and at most %s, not %s", maxMaintenance, duration)
	}
	err := m.changeGPUs(ctx, names, func(n *state.Node, named []gpu.Address) {
		now := time.Now()
		next := state.Maintenance{Until: now.Add(duration), GPUs: map[gpu.Address]time.Time{}}
		for _, address := range named {
			next.GPUs[address] = now
		}
		maps.Copy(next.GPUs, n.Maintenance.GPUs)
		n.Maintenance, n.Health.Blind = next, errMaintenance.Error()
		klog.FromContext(ctx).Info("Maintenance started", "gpus", names, "until", next.Until.Round(time.Second))
	})
	if err != nil {
		return err
	}
	if !poll(ctx, func() bool { return !m.usingNVML.Load() && m.launcher.Idle() }) {
		return errors.New("maintenance has started, but an NVML worker is stuck in the driver and still holds GPUs open: reboot the node")
	}
	return nil
}

// EndMaintenance ends the maintenance of the named GPUs, or of all if none is named, and reopens
// NVML if no other is left. It takes the operator's word that those GPUs were reset, so passing
// probes lift their faults that need a reset. It waits a little for those probes.
func (m *Monitor) EndMaintenance(ctx context.Context, names []string) error {
	var ended time.Time
	var wasReset []gpu.Address
	err := m.changeGPUs(ctx, names, func(n *state.Node, named []gpu.Address) {
		ended, wasReset = time.Now(), named
		if len(named) == 0 {
			wasReset = slices.Collect(maps.Keys(n.Maintenance.GPUs))
		}
		n.Maintenance.GPUs = maps.Clone(n.Maintenance.GPUs)
		for _, address := range wasReset {
			slot := n.Slot(address)
			slot.Health = slot.Health.Reset()
			delete(n.Maintenance.GPUs, address)
		}
		if len(n.Maintenance.GPUs) == 0 {
			n.Maintenance = state.Maintenance{}
		}
		klog.FromContext(ctx).Info("Maintenance ended", "gpus", wasReset, "stillInMaintenance", len(n.Maintenance.GPUs))
	})
	if err != nil || m.state.Mode() == state.Off {
		return err
	}
	m.prompt("")
	poll(ctx, func() bool {
		s := m.state.Snapshot()
		return s.Maintenance.Active() || s.NoNVML != errMaintenance.Error() && !slices.ContainsFunc(s.GPUs, func(g state.GPU) bool {
			return slices.Contains(wasReset, g.Address) && g.Health.ProbedAt.Before(ended)
		})
	})
	return nil
}

// changeGPUs runs f with the GPUs that names mean, unless one of them means none.
func (m *Monitor) changeGPUs(ctx context.Context, names []string, f func(*state.Node, []gpu.Address)) (err error) {
	ran := m.change(ctx, func(n *state.Node) {
		named := make([]gpu.Address, len(names))
		for i, name := range names {
			if named[i], err = n.Find(name); err != nil {
				return
			}
		}
		f(n, named)
	})
	if !ran {
		return ctx.Err()
	}
	return err
}

// awaitMaintenanceEnd returns when there is no maintenance, and reports whether there was.
func (m *Monitor) awaitMaintenanceEnd(ctx context.Context) (waited bool) {
	for ctx.Err() == nil {
		s := m.state.Snapshot()
		if !s.Maintenance.Active() {
			break
		}
		if !waited {
			m.change(ctx, func(n *state.Node) { n.Settled, n.Health.Blind = true, errMaintenance.Error() })
		}
		waited = true
		select {
		case <-ctx.Done():
		case <-s.Changed:
		case <-time.After(time.Until(s.Maintenance.Until)):
			m.change(ctx, func(n *state.Node) {
				// Nobody has said that a GPU was reset, so no fault is lifted.
				if n.Maintenance.Active() && !n.Maintenance.Until.After(time.Now()) {
					n.Maintenance = state.Maintenance{}
					klog.FromContext(ctx).Info("Maintenance expired")
				}
			})
		}
	}
	return waited
}

func poll(ctx context.Context, done func() bool) bool {
	return wait.PollUntilContextTimeout(ctx, 10*time.Millisecond, maintenanceWait, true,
		func(context.Context) (bool, error) { return done(), nil }) == nil
}
