package state

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
)

// Node is what is known about a node's GPUs. It has one owner, the monitor.
type Node struct {
	BootID string
	Driver gpu.Driver
	// Slots are in the order of their addresses.
	Slots []Slot
	// Health holds what is true of all GPUs.
	Health      health.Record
	Maintenance Maintenance
	// NoKernelLog says why the kernel log cannot be read, or is empty.
	NoKernelLog string
	// DynamicMIG lets claims choose how the GPUs in MIG mode are divided.
	DynamicMIG bool
	// Settled is set once the first look at the hardware is over, whatever it found.
	Settled bool
	// Evict is set if a fatal fault is to evict the pods that use the GPU.
	Evict bool
}

// Slot is a PCI slot that holds, or once held, a GPU. The name and the orders belong to the
// slot, because claims and operators refer to it. The health belongs to the card.
type Slot struct {
	// Address is the card's UUID if NVML gives no address.
	Address gpu.Address
	// Name, UUID, Product and Serial are empty until NVML has shown a card in the slot.
	Name, UUID, Product, Serial string
	// Identified is set if NVML has shown the card since the last boot.
	Identified bool
	// OnBus is set if sysfs has listed a GPU here since the last boot.
	OnBus bool
	// OffBus is set while sysfs says that this GPU is gone, whatever NVML remembers of it.
	OffBus bool
	// PassedThrough is set while the card is set aside for a virtual machine.
	PassedThrough bool
	// Card is nil until this process has described and probed the card. It is never changed in place.
	Card *gpu.GPU
	// SawUncontained is when this process last saw an uncontained error as it happened.
	SawUncontained time.Time
	// Unwatched says why the card's NVML events do not arrive, or is empty.
	Unwatched string
	Health    health.Record
	// Past has the card's last faults, the latest first. It is never changed in place.
	Past   []PastFault
	Orders Orders
}

// Expected reports whether NVML should show a GPU in the slot.
func (s Slot) Expected() bool { return (s.Name != "" || s.OnBus) && !s.PassedThrough }

// Label names the slot for people.
func (s Slot) Label() string { return cmp.Or(s.Name, string(s.Address)) }

// PastFault is a fault that was lifted.
type PastFault struct {
	health.Fault
	Ended time.Time
}

// maxPastFaults bounds the history of a card.
const maxPastFaults = 10

// Slot returns the slot at address, and adds it if it is new. The pointer is valid until the
// next slot is added.
func (n *Node) Slot(address gpu.Address) *Slot {
	i, found := slices.BinarySearchFunc(n.Slots, address, func(s Slot, a gpu.Address) int { return cmp.Compare(s.Address, a) })
	if !found {
		n.Slots = slices.Insert(n.Slots, i, Slot{Address: address})
	}
	return &n.Slots[i]
}

// Find returns the GPU that an operator means by a device name, a UUID or a PCI address.
func (n *Node) Find(name string) (gpu.Address, error) {
	name = strings.TrimSpace(name)
	address, _ := gpu.ParseAddress(name)
	var known []string
	for _, s := range n.Slots {
		if !s.Expected() {
			continue
		}
		if s.Address == address || name != "" && (strings.EqualFold(s.Name, name) || strings.EqualFold(s.UUID, name)) {
			return s.Address, nil
		}
		known = append(known, s.Label())
	}
	return "", fmt.Errorf("no GPU is called %q: give a UUID, a PCI address or one of [%s]", name, strings.Join(known, " "))
}

// Identify records that NVML shows g. It returns g's slot, and the UUID of the card that g has
// replaced there, if any.
func (n *Node) Identify(g gpu.GPU) (slot *Slot, replaced string) {
	if i := slices.IndexFunc(n.Slots, func(s Slot) bool { return s.UUID == g.UUID && s.Address != g.Address }); i >= 0 {
		switch old := n.Slots[i]; {
		case g.Address == "":
			g.Address = old.Address
		case old.Address == gpu.Address(old.UUID), !old.OnBus && !old.Identified && n.Slot(g.Address).Name == "":
			// NVML has begun to give the card's address, or its slot has a new one, as a VM's can.
			n.Forget(old.Address)
			slot = n.Slot(g.Address)
			slot.insert(old)
			slot.Name, slot.Orders, slot.Past = old.Name, old.Orders, old.Past
		default:
			// The card has moved, and takes its health along. The card that it displaces waits in
			// the slot that it has left, until NVML shows where that one went.
			slot = n.Slot(g.Address)
			displaced := *slot
			replaced = displaced.UUID
			slot.insert(old)
			n.Slot(old.Address).insert(displaced)
		}
	}

	slot = n.Slot(cmp.Or(g.Address, gpu.Address(g.UUID)))
	if slot.UUID != g.UUID {
		replaced = slot.UUID
		slot.insert(Slot{UUID: g.UUID})
	}
	slot.Product, slot.Serial, slot.Identified = cmp.Or(g.Product, slot.Product), cmp.Or(g.Serial, slot.Serial), true
	if slot.Name == "" {
		slot.Name = n.freeName(g.Minor)
	}
	return slot, replaced
}

// insert puts the card that was in the slot from in the place of this slot's.
func (s *Slot) insert(from Slot) {
	staying := slices.DeleteFunc(slices.Clone(s.Health.Faults), func(f health.Fault) bool { return !s.awaitsCard(f) })
	s.UUID, s.Product, s.Identified, s.Card, s.Health = from.UUID, from.Product, from.Identified, nil, from.Health
	s.Serial, s.Past = from.Serial, from.Past
	s.Health.Faults = append(slices.DeleteFunc(slices.Clone(from.Health.Faults), from.awaitsCard), staying...)
}

// awaitsCard reports whether f is an XID from before NVML showed a card in the slot in this boot.
// It is about whichever card NVML then shows.
func (s Slot) awaitsCard(f health.Fault) bool {
	return !s.Identified && !f.Repaired && f.Kind == health.KindXID
}

// Forget removes the slot at address, and frees its name.
func (n *Node) Forget(address gpu.Address) {
	n.Slots = slices.DeleteFunc(n.Slots, func(s Slot) bool { return s.Address == address })
}

// freeName returns NVIDIA's name for the GPU with the given minor, unless another slot has it.
func (n *Node) freeName(minor int) string {
	for next := len(n.Slots) - 1; ; next++ {
		name := fmt.Sprintf("gpu-%d", minor)
		if !slices.ContainsFunc(n.Slots, func(s Slot) bool { return s.Name == name }) {
			return name
		}
		minor = next
	}
}

// Reboot records that the node is in a new boot.
func (n *Node) Reboot(bootID string) {
	n.BootID, n.Health = bootID, n.Health.Rebooted()
	n.expireMaintenance(time.Now())
	n.Slots = slices.DeleteFunc(n.Slots, func(s Slot) bool { return s.Name == "" && s.Orders.Empty() })
	for i := range n.Slots {
		s := &n.Slots[i]
		s.Identified, s.OnBus, s.OffBus, s.Health = false, false, false, s.Health.Rebooted()
	}
}

// Judge applies one observation.
func (n *Node) Judge(policy health.Policy, o health.Observation) {
	if o.Address == "" {
		n.judgeAll(policy, o)
		return
	}
	slot := n.Slot(o.Address)
	if slot.PassedThrough || slot.OffBus && o.Kind == health.KindProbe || o.UUID != "" && o.UUID != slot.UUID {
		return
	}
	before := slot.Health
	if slot.Card != nil {
		slot.Health = slot.Health.Placed(slot.Card, o.At.Add(-policy.Settle))
		o.Scope, _ = slot.Card.Place(o.Scope)
		if o.Kind == health.KindXID && o.Code == health.XIDUncontained && o.Source != health.SourceTakeOver {
			slot.SawUncontained = o.At
		}
	}
	slot.Health = policy.Judge(slot.Health, o)
	slot.remember(before, slot.Health, o.At)
	if o.Kind == health.KindProbe {
		// One GPU that answers shows that the driver does.
		n.judgeAll(policy, health.Observation{Fact: health.Fact{Kind: health.KindProbe}, At: o.At})
	}
}

func (n *Node) judgeAll(policy health.Policy, o health.Observation) {
	before := n.Health
	n.Health = policy.Judge(before, o)
	for i := range n.Slots {
		n.Slots[i].remember(before, n.Health, o.At)
	}
}

// remember adds to the card's history the faults that were lifted between two records.
func (s *Slot) remember(before, after health.Record, at time.Time) {
	for _, f := range before.Faults {
		// A fault's scope changes when it is tied to memory slices.
		stands := func(g health.Fault) bool { return g.Kind == f.Kind && g.Code == f.Code && g.Scope.Overlaps(f.Scope) }
		if !slices.ContainsFunc(after.Faults, stands) {
			s.Past = append([]PastFault{{f, at}}, s.Past[:min(len(s.Past), maxPastFaults-1)]...)
		}
	}
}
