package state

import (
	"slices"
	"strconv"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/pkg/api"
)

// Mode is what is done about health.
type Mode string

// The modes.
const (
	// Enforce fences unhealthy devices.
	Enforce Mode = "enforce"
	// Observe reports health and fences nothing.
	Observe Mode = "observe"
	// Off does not look at health.
	Off Mode = "off"
)

// Condition is a device's health, and what is done about it.
type Condition struct {
	Status health.Status
	// Fences keep new work off the device. The most telling one is first.
	Fences []Fence
}

// Fenced reports whether the device gets no new work.
func (c Condition) Fenced() bool { return len(c.Fences) > 0 }

// Explain explains the fence, or else the verdict.
func (c Condition) Explain() health.Explanation {
	if c.Fenced() {
		return c.Fences[0].Fault.Explain()
	}
	return c.Status.Explain()
}

// Fence is a fault, and the taint that stands for it.
type Fence struct {
	Key, Value string
	Fault      health.Fault
}

func (n *Node) condition(slot Slot, scope gpu.Scope, mode Mode) Condition {
	card, node := slot.Health, n.Health
	switch {
	case mode == Off:
		card, node = health.Record{Blind: "health monitoring is off"}, health.Record{}
	case slot.Card == nil && card.Blind == "":
		card.Blind = "NVML has not shown the GPU yet"
	}
	c := Condition{Status: health.StatusOf(scope, card, node)}
	if mode == Enforce {
		c.Fences = fences(c.Status.Faults)
	}
	if since, named := n.Maintenance.GPUs[slot.Address]; named {
		hold := health.Fault{Kind: health.KindMaintenance, Source: health.SourceOperator, Fences: true, Since: since}
		c.Fences = append(c.Fences, Fence{Key: api.TaintMaintenance, Fault: hold})
	}
	return c
}

func fences(faults []health.Fault) []Fence {
	hasXID := slices.ContainsFunc(faults, func(f health.Fault) bool { return f.Fences && f.Kind == health.KindXID })
	var fences []Fence
	for _, f := range faults {
		switch {
		case !f.Fences:
		case f.Kind == health.KindXID:
			fences = append(fences, Fence{api.TaintXID, strconv.Itoa(f.Code), f})
		case f.Absent():
			fences = append(fences, Fence{api.TaintGPULost, "", f})
		case f.Kind == health.KindRecoveryAction && hasXID:
			// The XID stands for it, so that a claim which tolerates XIDs needs nothing more.
		default:
			fences = append(fences, Fence{api.TaintUnhealthy, string(f.Kind), f})
		}
	}
	return fences
}
