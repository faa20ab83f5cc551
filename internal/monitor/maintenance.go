package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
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
		n.StartMaintenance(named, now, now.Add(duration))
	})
	if err != nil {
		return err
	}
	if !m.await(ctx, func(s *state.Snapshot) bool { return s.Maintenance.Closed || !s.Maintenance.Active() }) {
		return errors.New("maintenance has started, but an NVML worker is stuck in the driver and still holds GPUs open: reboot the node")
	}
	return nil
}

// EndMaintenance ends the maintenance of the named GPUs, or of all if none is named, and reopens
// NVML if no other is left. It takes the operator's word that those GPUs were reset, so passing
// probes lift their faults that need a reset. It waits a little for those probes.
func (m *Monitor) EndMaintenance(ctx context.Context, names []string) error {
	err := m.changeGPUs(ctx, names, func(n *state.Node, named []gpu.Address) {
		if len(named) == 0 {
			named = slices.Collect(maps.Keys(n.Maintenance.GPUs))
			n.Maintenance = state.Maintenance{}
		}
		for _, address := range named {
			n.EndMaintenance(address, time.Now())
		}
		klog.FromContext(ctx).Info("Maintenance ended", "gpus", named, "stillInMaintenance", len(n.Maintenance.GPUs))
	})
	if err != nil || m.state.Mode() == state.Off {
		return err
	}
	m.prompt("")
	m.await(ctx, func(s *state.Snapshot) bool {
		return s.Maintenance.Active() || s.NoNVML != state.ClosedForMaintenance &&
			!slices.ContainsFunc(s.GPUs, func(g state.GPU) bool { return !g.Orders.ProbeAfter.IsZero() })
	})
	return nil
}

// Obey carries out an operator's orders for the GPU at address. It returns when they are saved and
// in the state, and does not wait for NVML to close or for a probe.
func (m *Monitor) Obey(ctx context.Context, address gpu.Address, orders state.Orders) {
	probe := false
	m.change(ctx, func(n *state.Node) {
		n.Obey(address, orders, time.Now())
		probe = !n.Slot(address).Orders.ProbeAfter.IsZero()
	})
	if probe {
		m.prompt(address)
	}
}

// Forget stops expecting GPUs that have been taken out of the node for good.
func (m *Monitor) Forget(ctx context.Context, names []string) error {
	var refusal error
	err := m.changeGPUs(ctx, names, func(n *state.Node, named []gpu.Address) {
		for _, address := range named {
			slot := n.Slot(address)
			if slot.OnBus && !slot.OffBus || !slices.ContainsFunc(slot.Health.Faults, health.Fault.Absent) || n.Maintenance.Active() {
				refusal = fmt.Errorf("%s cannot be forgotten: that is only for a GPU that is gone from the bus, outside maintenance", slot.Label())
				return
			}
		}
		for _, address := range named {
			n.Forget(address)
		}
		klog.FromContext(ctx).Info("GPUs forgotten", "gpus", names)
	})
	return cmp.Or(err, refusal)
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
		// No worker can start before this function returns, so once none is left, NVML stays closed.
		idle := m.launcher.Idle()
		if !waited || idle && !s.Maintenance.Closed {
			m.change(ctx, func(n *state.Node) {
				n.Settled, n.Health.Blind, n.Maintenance.Closed = true, state.ClosedForMaintenance, idle && n.Maintenance.Active()
			})
		}
		waited = true
		var again <-chan time.Time
		if !idle {
			again = time.After(20 * time.Millisecond)
		}
		select {
		case <-ctx.Done():
		case <-s.Changed:
		case <-again:
		}
	}
	return waited
}

// await reports whether done became true within maintenanceWait.
func (m *Monitor) await(ctx context.Context, done func(*state.Snapshot) bool) bool {
	ctx, cancel := context.WithTimeout(ctx, maintenanceWait)
	defer cancel()
	_, err := m.state.Await(ctx, done)
	return err == nil
}
