package state

import (
	"slices"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
)

// Snapshot is the state at one moment. Every output is computed from one, so outputs cannot
// disagree. It must not be changed.
type Snapshot struct {
	BootID      string
	Driver      gpu.Driver
	Maintenance Maintenance
	// NoNVML and NoKernelLog say why that source is unavailable, or are empty.
	NoNVML, NoKernelLog string
	// Settled is set once the first look at the hardware is over. Until then, a device that is
	// not listed may simply not have been found yet.
	Settled bool
	// GPUs has one entry for each physical GPU that the node should have, in PCI order.
	GPUs []GPU
	// Devices has what claims can name, in PCI order: whole GPUs and MIG devices.
	Devices []Device
	// Names has the device name of each slot that has one, by address.
	Names map[string]string
	// Changed is closed when a newer snapshot differs in more than counts and times.
	Changed <-chan struct{}
}

// HeadStart is how long the outputs that only inform wait after a change. Their requests would slow
// down the write of the slices, until which pods still land on a broken GPU.
const HeadStart = 50 * time.Millisecond

// GPU is a physical GPU, with the worst health of its parts.
type GPU struct {
	Slot
	Condition
}

// Device is a whole GPU or a MIG device.
type Device struct {
	Name    string
	Address gpu.Address
	UUID    string
	// GPU is nil if NVML has not shown the device to this process. It then cannot be offered.
	GPU *gpu.GPU
	// Instance is set for a MIG device.
	Instance *gpu.Instance
	// Dynamic is set for a MIG device that exists only while a claim has it. Until then its
	// Instance has no UUID, and the device has that of its GPU.
	Dynamic bool
	Condition
}

// Exists reports whether a container could be given the device as it is.
func (d Device) Exists() bool { return d.GPU != nil && (!d.Dynamic || d.Instance.UUID != "") }

// Scope returns the part of its GPU that the device is.
func (d Device) Scope() gpu.Scope {
	if d.Instance == nil {
		return gpu.Scope{}
	}
	return d.Instance.Scope
}

// GPU returns the GPU in the slot at address.
func (s *Snapshot) GPU(address gpu.Address) (GPU, bool) {
	for i := range s.GPUs {
		if s.GPUs[i].Address == address {
			return s.GPUs[i], true
		}
	}
	return GPU{}, false
}

// Device returns the device with the given name.
func (s *Snapshot) Device(name string) (Device, bool) {
	for i := range s.Devices {
		if s.Devices[i].Name == name {
			return s.Devices[i], true
		}
	}
	return Device{}, false
}

func newSnapshot(n *Node, mode Mode, created map[string]string) *Snapshot {
	s := &Snapshot{BootID: n.BootID, Driver: n.Driver, Maintenance: n.Maintenance, Settled: n.Settled}
	s.NoNVML, s.NoKernelLog = n.Health.Blind, n.NoKernelLog
	s.Names = map[string]string{}
	for _, slot := range n.Slots {
		if slot.Name != "" {
			s.Names[string(slot.Address)] = slot.Name
		}
		if !slot.Expected() {
			continue
		}
		whole := n.condition(slot, gpu.Scope{}, mode)
		s.GPUs = append(s.GPUs, GPU{slot, whole})
		switch {
		case slot.Name == "":
		case slot.Card == nil || !slot.Card.MIG:
			s.Devices = append(s.Devices, Device{Name: slot.Name, Address: slot.Address, UUID: slot.UUID, GPU: slot.Card, Condition: whole})
		default:
			for _, d := range partitions(slot, n.DynamicMIG, created) {
				d.Condition = n.condition(slot, d.Scope(), mode)
				s.Devices = append(s.Devices, d)
			}
		}
	}
	return s
}

// sameAs reports whether the snapshots differ only in counts and times.
func (s *Snapshot) sameAs(other *Snapshot) bool {
	return s.Settled == other.Settled && s.Driver == other.Driver && s.NoNVML == other.NoNVML &&
		s.NoKernelLog == other.NoKernelLog && s.Maintenance.Until.Equal(other.Maintenance.Until) &&
		s.Maintenance.Closed == other.Maintenance.Closed &&
		slices.EqualFunc(s.Devices, other.Devices, func(a, b Device) bool { return a.Name == b.Name && a.Dynamic == b.Dynamic }) &&
		slices.EqualFunc(s.GPUs, other.GPUs, func(a, b GPU) bool {
			return a.Address == b.Address && a.Name == b.Name && a.UUID == b.UUID && a.Card == b.Card &&
				a.Unwatched == b.Unwatched && a.Status.Blind == b.Status.Blind && a.Orders.equal(b.Orders) &&
				slices.EqualFunc(a.Fences, b.Fences, Fence.sameTaint) &&
				slices.EqualFunc(a.Status.Faults, b.Status.Faults, sameFault)
		})
}

func sameFault(a, b health.Fault) bool {
	a.LastSeen, a.Count = time.Time{}, 0
	b.LastSeen, b.Count = time.Time{}, 0
	return a == b
}
