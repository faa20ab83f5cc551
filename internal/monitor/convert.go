package monitor

import (
	"time"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

func fileFromNode(n *state.Node, cursor *uint64, level detail) checkpoint.Health {
	file := checkpoint.Health{BootID: n.BootID, KernelLogCursor: cursor, MaintenanceUntil: n.Maintenance.Until}
	if level == essentials && cursor != nil {
		file.KernelLogCursor = new(uint64)
	}
	for _, slot := range n.Slots {
		g := checkpoint.GPU{
			Address: string(slot.Address), Name: slot.Name, UUID: slot.UUID, Product: slot.Product, Identified: slot.Identified,
			HasRecoveryAction: slot.Health.HasAction, Returns: slot.Health.Returns, LastReturn: slot.Health.LastReturn,
			MaintenanceSince: n.Maintenance.GPUs[slot.Address],
		}
		for _, f := range slot.Health.Faults {
			saved := checkpoint.Fault{
				Kind: string(f.Kind), Code: f.Code, Source: string(f.Source), Fences: f.Fences, Fatal: f.Fatal, Since: f.Since,
				Raised: f.Raised, Vanished: f.Vanished, Repaired: f.Repaired, PassingSince: f.PassingSince,
			}
			if level == everything {
				saved.LastSeen, saved.Count = f.LastSeen, f.Count
			}
			if f.Scope.Level >= gpu.GPUInstance {
				saved.GPUInstance, saved.SliceStart, saved.SliceCount = new(f.Scope.GI), f.Scope.Start, f.Scope.Size
			}
			if f.Scope.Level == gpu.ComputeInstance {
				saved.ComputeInstance = new(f.Scope.CI)
			}
			g.Faults = append(g.Faults, saved)
		}
		file.GPUs = append(file.GPUs, g)
	}
	return file
}

func nodeFromFile(file checkpoint.Health, now time.Time) state.Node {
	// If the clock was set back, evidence would have to wait for it to catch up.
	past := func(t time.Time) time.Time {
		if t.After(now) {
			return now
		}
		return t
	}
	n := state.Node{BootID: file.BootID}
	n.Maintenance = state.Maintenance{Until: file.MaintenanceUntil, GPUs: map[gpu.Address]time.Time{}}
	for _, g := range file.GPUs {
		slot := n.Slot(gpu.Address(g.Address))
		slot.Name, slot.UUID, slot.Product, slot.Identified = g.Name, g.UUID, g.Product, g.Identified
		slot.Health = health.Record{HasAction: g.HasRecoveryAction, Returns: g.Returns, LastReturn: past(g.LastReturn)}
		if !g.MaintenanceSince.IsZero() {
			n.Maintenance.GPUs[slot.Address] = g.MaintenanceSince
		}
		for _, saved := range g.Faults {
			f := health.Fault{
				Kind: health.Kind(saved.Kind), Code: saved.Code, Source: health.Source(saved.Source), Fences: saved.Fences, Fatal: saved.Fatal,
				Since: saved.Since, LastSeen: past(saved.LastSeen), Count: saved.Count,
				Raised: saved.Raised, Vanished: saved.Vanished, Repaired: saved.Repaired, PassingSince: past(saved.PassingSince),
			}
			if saved.GPUInstance != nil {
				f.Scope = gpu.Scope{Level: gpu.GPUInstance, GI: *saved.GPUInstance, Start: saved.SliceStart, Size: saved.SliceCount}
				if saved.ComputeInstance != nil {
					f.Scope.Level, f.Scope.CI = gpu.ComputeInstance, *saved.ComputeInstance
				}
			}
			slot.Health.Faults = append(slot.Health.Faults, f)
		}
	}
	return n
}
