package state

import (
	"maps"
	"slices"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
)

// probeWait bounds the wait for the probe that follows a reset or a clearing.
const probeWait = 15 * time.Second

// MaxReason and MaxAuthor keep a hold's text inside the limits of Events and pod status.
const (
	MaxReason = 256
	MaxAuthor = 128
)

// Orders is what operators want of a slot, and how far that has come. Its slices are never
// changed in place.
type Orders struct {
	// Revision is that of the GPU object from which they came. It is zero after a restart.
	Revision Revision
	Holds    []Hold
	// Clear has the IDs of faults that are said to be over.
	Clear  []string
	Window Window
	// ProbeAfter is set while the orders wait for a probe that begins later than it.
	ProbeAfter time.Time
}

// Revision identifies one spec of one GPU object.
type Revision struct {
	UID        string
	Generation int64
}

// Hold is a fence that an operator has put up.
type Hold struct {
	Name, ID string
	// Kind is KindCordon, KindVerdict or KindDrill.
	Kind       health.Kind
	Reason, By string
	// Duration is zero for a hold that does not expire.
	Duration time.Duration
	Since    time.Time
	Expired  bool
}

// Until returns when the hold expires, or zero.
func (h Hold) Until() time.Time {
	if h.Duration == 0 {
		return time.Time{}
	}
	return h.Since.Add(h.Duration)
}

// Is reports whether other is the same hold, though perhaps reworded.
func (h Hold) Is(other Hold) bool {
	return h.Name == other.Name && h.ID == other.ID && h.Kind == other.Kind
}

// Window is a request for maintenance. The zero value is none.
type Window struct {
	ID       string
	Duration time.Duration
	// Done is the operator's word that the GPU was reset.
	Done bool
	// Ended is zero while the window is open. Expired is set if nobody ended it.
	Ended   time.Time
	Expired bool
}

// Open reports whether the request still keeps its GPU in maintenance.
func (w Window) Open() bool { return w.ID != "" && w.Ended.IsZero() }

// Empty reports whether the orders ask for nothing.
func (o Orders) Empty() bool { return len(o.Holds) == 0 && len(o.Clear) == 0 && o.Window.ID == "" }

func (o Orders) equal(other Orders) bool {
	return o.Revision == other.Revision && o.Window == other.Window && o.ProbeAfter.Equal(other.ProbeAfter) &&
		slices.Equal(o.Holds, other.Holds) && slices.Equal(o.Clear, other.Clear)
}

// Obey gives the slot at address new orders. What they have in common with its old ones goes on
// as it was, so that no request is carried out twice.
func (n *Node) Obey(address gpu.Address, orders Orders, now time.Time) {
	slot := n.Slot(address)
	holds := slices.Clone(orders.Holds)
	for i, hold := range holds {
		if j := slices.IndexFunc(slot.Orders.Holds, hold.Is); j >= 0 {
			holds[i].Since, holds[i].Expired = slot.Orders.Holds[j].Since, slot.Orders.Holds[j].Expired
		} else if hold.Since.IsZero() {
			holds[i].Since = now
		}
	}
	slot.Orders.Revision, slot.Orders.Holds, slot.Orders.Clear = orders.Revision, holds, orders.Clear
	if cleared, found := slot.Health.Cleared(orders.Clear); found {
		slot.Health, slot.Orders.ProbeAfter = cleared, now
	}
	n.obeyWindow(slot, orders.Window, now)
}

func (n *Node) obeyWindow(slot *Slot, window Window, now time.Time) {
	old := slot.Orders.Window
	isNew := window.ID != old.ID
	if !isNew {
		window.Ended, window.Expired = old.Ended, old.Expired
	}
	slot.Orders.Window = window
	_, inMaintenance := n.Maintenance.GPUs[slot.Address]
	switch {
	case window.ID == "":
		if old.Open() {
			n.leaveMaintenance(slot.Address)
		}
	case window.Done && window.Open() && inMaintenance:
		n.EndMaintenance(slot.Address, now)
	case window.Done && window.Open():
		slot.Orders.Window.Ended = now
	case window.Done && window.Expired && !isNew:
		slot.Health, slot.Orders.ProbeAfter = slot.Health.ResetBefore(window.Ended), now
		slot.Orders.Window.Expired = false
	case window.Open() && isNew:
		until := now.Add(window.Duration)
		if n.Maintenance.Until.After(until) {
			until = n.Maintenance.Until
		}
		n.StartMaintenance([]gpu.Address{slot.Address}, now, until)
	}
}

// Tend ends what has run out by now. It returns when to call it again, or zero.
func (n *Node) Tend(now time.Time, mode Mode) (next time.Time) {
	due := func(at time.Time) bool {
		if at.After(now) && (next.IsZero() || at.Before(next)) {
			next = at
		}
		return !at.IsZero() && !at.After(now)
	}
	if due(n.Maintenance.Until) {
		n.expireMaintenance(n.Maintenance.Until)
	}
	for i := range n.Slots {
		o := &n.Slots[i].Orders
		for j, hold := range o.Holds {
			if !hold.Expired && due(hold.Until()) {
				o.Holds = slices.Clone(o.Holds)
				o.Holds[j].Expired = true
			}
		}
		// A new process offers a card only after its first probe.
		probed := n.Slots[i].Card != nil && n.Slots[i].Health.ProbedAt.After(o.ProbeAfter)
		if !o.ProbeAfter.IsZero() && (probed || mode == Off || n.Maintenance.Active() || due(o.ProbeAfter.Add(probeWait))) {
			o.ProbeAfter = time.Time{}
		}
	}
	return next
}

// ClosedForMaintenance is why no GPU can be seen during maintenance.
const ClosedForMaintenance = "NVML is closed for maintenance"

// Maintenance is a time during which no NVML handle is open. The zero value is none.
type Maintenance struct {
	Until time.Time
	// GPUs are the slots that the operator has named, each with the time of naming. The map is never
	// changed in place.
	GPUs map[gpu.Address]time.Time
	// Closed is set once the last handle is.
	Closed bool
}

// Active reports whether the maintenance has begun and has not been ended.
func (m Maintenance) Active() bool { return !m.Until.IsZero() }

// StartMaintenance begins maintenance or sets its end anew, and adds GPUs to it.
func (n *Node) StartMaintenance(addresses []gpu.Address, now, until time.Time) {
	gpus := map[gpu.Address]time.Time{}
	for _, address := range addresses {
		gpus[address] = now
	}
	maps.Copy(gpus, n.Maintenance.GPUs)
	n.Maintenance.Until, n.Maintenance.GPUs, n.Health.Blind = until, gpus, ClosedForMaintenance
}

// EndMaintenance takes the operator's word that the GPU at address was reset, and takes it out of
// maintenance. That ends if no GPU is left in it.
func (n *Node) EndMaintenance(address gpu.Address, now time.Time) {
	slot := n.Slot(address)
	slot.Health, slot.Orders.ProbeAfter = slot.Health.Reset(), now
	if slot.Orders.Window.Open() {
		slot.Orders.Window.Ended = now
	}
	n.leaveMaintenance(address)
}

func (n *Node) leaveMaintenance(address gpu.Address) {
	n.Maintenance.GPUs = maps.Clone(n.Maintenance.GPUs)
	delete(n.Maintenance.GPUs, address)
	if len(n.Maintenance.GPUs) == 0 {
		n.Maintenance = Maintenance{}
	}
}

// expireMaintenance lifts no fault, since nobody has said that a GPU was reset.
func (n *Node) expireMaintenance(at time.Time) {
	n.Maintenance = Maintenance{}
	for i := range n.Slots {
		if window := &n.Slots[i].Orders.Window; window.Open() {
			window.Ended, window.Expired = at, true
		}
	}
}
