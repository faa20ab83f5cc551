package monitor

import (
	"encoding/json"
	"time"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/internal/version"
)

func fileFromNode(n *state.Node, cursor *uint64, level detail) checkpoint.Health {
	file := checkpoint.Health{BootID: n.BootID, KernelLogCursor: cursor, MaintenanceUntil: n.Maintenance.Until}
	if level == essentials && cursor != nil {
		file.KernelLogCursor = new(uint64)
	}
	for _, slot := range n.Slots {
		w := slot.Orders.Window
		g := checkpoint.GPU{
			Address: string(slot.Address), Name: slot.Name, UUID: slot.UUID, Product: slot.Product, Serial: slot.Serial, Identified: slot.Identified,
			HasRecoveryAction: slot.Health.HasAction, Returns: slot.Health.Returns, LastReturn: slot.Health.LastReturn,
			MaintenanceSince: n.Maintenance.GPUs[slot.Address], ClearFaults: slot.Orders.Clear,
			Window: checkpoint.Window{ID: w.ID, Seconds: int(w.Duration.Seconds()), Done: w.Done, Ended: w.Ended, Expired: w.Expired},
		}
		for _, f := range slot.Health.Faults {
			if level == essentials {
				f.LastSeen, f.Count = time.Time{}, 0
			}
			g.Faults = append(g.Faults, savedFault(f, time.Time{}))
		}
		for _, f := range slot.Past {
			g.PastFaults = append(g.PastFaults, savedFault(f.Fault, f.Ended))
		}
		for _, h := range slot.Orders.Holds {
			g.Holds = append(g.Holds, checkpoint.Hold{
				Name: h.Name, ID: h.ID, Kind: string(h.Kind), Reason: h.Reason, By: h.By,
				Seconds: int(h.Duration.Seconds()), Since: h.Since, Expired: h.Expired,
			})
		}
		file.GPUs = append(file.GPUs, g)
	}
	if n.Maintenance.Active() {
		found := discovered{Version: version.String(), Driver: n.Driver}
		for _, slot := range n.Slots {
			found.Cards = append(found.Cards, slot.Card)
		}
		file.Discovered, _ = json.Marshal(found) // Plain values always encode.
	}
	return file
}

// discovered lets the GPUs stay in service through a restart during maintenance.
type discovered struct {
	Version string
	Driver  gpu.Driver
	Cards   []*gpu.GPU
}

// restoreDiscovered gives the slots their cards, if this release saved them in this boot.
func restoreDiscovered(n *state.Node, file checkpoint.Health) {
	var found discovered
	if !n.Maintenance.Active() || json.Unmarshal(file.Discovered, &found) != nil || found.Version != version.String() {
		return
	}
	n.Driver = found.Driver
	for _, card := range found.Cards {
		if card != nil {
			n.Slot(card.Address).Card = card
		}
	}
}

func savedFault(f health.Fault, ended time.Time) checkpoint.Fault {
	saved := checkpoint.Fault{
		Kind: string(f.Kind), Code: f.Code, Source: string(f.Source), Detail: f.Detail, Fences: f.Fences, Fatal: f.Fatal,
		Since: f.Since, LastSeen: f.LastSeen, Count: f.Count, Renewed: f.Renewed, Ended: ended,
		Raised: f.Raised, Vanished: f.Vanished, Repaired: f.Repaired, PassingSince: f.PassingSince,
	}
	if f.Scope.Level >= gpu.GPUInstance {
		saved.GPUInstance, saved.SliceStart, saved.SliceCount = new(f.Scope.GI), f.Scope.Start, f.Scope.Size
	}
	if f.Scope.Level == gpu.ComputeInstance {
		saved.ComputeInstance = new(f.Scope.CI)
	}
	return saved
}

func nodeFromFile(file checkpoint.Health, now time.Time) state.Node {
	n := state.Node{BootID: file.BootID}
	n.Maintenance = state.Maintenance{Until: file.MaintenanceUntil, GPUs: map[gpu.Address]time.Time{}}
	for _, g := range file.GPUs {
		slot := n.Slot(gpu.Address(g.Address))
		slot.Name, slot.UUID, slot.Product, slot.Serial, slot.Identified = g.Name, g.UUID, g.Product, g.Serial, g.Identified
		slot.Health = health.Record{HasAction: g.HasRecoveryAction, Returns: g.Returns, LastReturn: notAfter(now, g.LastReturn)}
		if !g.MaintenanceSince.IsZero() {
			n.Maintenance.GPUs[slot.Address] = g.MaintenanceSince
		}
		for _, saved := range g.Faults {
			slot.Health.Faults = append(slot.Health.Faults, loadedFault(saved, now))
		}
		for _, saved := range g.PastFaults {
			slot.Past = append(slot.Past, state.PastFault{Fault: loadedFault(saved, now), Ended: saved.Ended})
		}
		w := g.Window
		slot.Orders.Window = state.Window{ID: w.ID, Duration: time.Duration(w.Seconds) * time.Second, Done: w.Done, Ended: w.Ended, Expired: w.Expired}
		slot.Orders.Clear = g.ClearFaults
		for _, h := range g.Holds {
			slot.Orders.Holds = append(slot.Orders.Holds, state.Hold{
				Name: h.Name, ID: h.ID, Kind: health.Kind(h.Kind), Reason: h.Reason, By: h.By,
				Duration: time.Duration(h.Seconds) * time.Second, Since: notAfter(now, h.Since), Expired: h.Expired,
			})
		}
	}
	return n
}

func loadedFault(saved checkpoint.Fault, now time.Time) health.Fault {
	f := health.Fault{
		Kind: health.Kind(saved.Kind), Code: saved.Code, Source: health.Source(saved.Source), Detail: saved.Detail, Fences: saved.Fences, Fatal: saved.Fatal,
		Since: saved.Since, LastSeen: notAfter(now, saved.LastSeen), Count: saved.Count, Renewed: saved.Renewed,
		Raised: saved.Raised, Vanished: saved.Vanished, Repaired: saved.Repaired, PassingSince: notAfter(now, saved.PassingSince),
	}
	if saved.GPUInstance != nil {
		f.Scope = gpu.Scope{Level: gpu.GPUInstance, GI: *saved.GPUInstance, Start: saved.SliceStart, Size: saved.SliceCount}
		if saved.ComputeInstance != nil {
			f.Scope.Level, f.Scope.CI = gpu.ComputeInstance, *saved.ComputeInstance
		}
	}
	return f
}

// notAfter limits a saved time. If the clock was set back, evidence would have to wait for it to catch up.
func notAfter(now, t time.Time) time.Time {
	if t.After(now) {
		return now
	}
	return t
}
