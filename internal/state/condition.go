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

// FencedFor reports whether a fault or a hold of the given kind fences the device.
func (c Condition) FencedFor(kind health.Kind) bool {
	return slices.ContainsFunc(c.Fences, func(f Fence) bool { return f.Fault.Kind == kind })
}

// Explain explains the fence, or else the verdict.
func (c Condition) Explain() health.Explanation {
	if c.Fenced() {
		return c.Fences[0].Fault.Explain()
	}
	return c.Status.Explain()
}

// Fence is a fault or a hold, and the taint that stands for it.
type Fence struct {
	Key, Value string
	Fault      health.Fault
	// Evicts makes the taint NoExecute, and not NoSchedule.
	Evicts bool
}

func (f Fence) sameTaint(other Fence) bool {
	return f.Key == other.Key && f.Value == other.Value && f.Evicts == other.Evicts
}

func (n *Node) condition(slot Slot, scope gpu.Scope, mode Mode) Condition {
	card, node := slot.Health, n.Health
	switch {
	case mode == Off:
		card, node = health.Record{Blind: "health monitoring is off"}, health.Record{}
	case slot.Card == nil && card.Blind == "":
		card.Blind = "NVML has not shown the GPU yet"
	}
	// A verdict or a drill counts as a fault. A cordon or maintenance says nothing about health.
	var neutral []health.Fault
	if since, named := n.Maintenance.GPUs[slot.Address]; named {
		neutral = append(neutral, health.Fault{Kind: health.KindMaintenance, Source: health.SourceOperator, Fences: true, Since: since})
	}
	for _, hold := range slot.Orders.Holds {
		switch {
		case hold.Expired:
		case hold.Kind == health.KindCordon:
			neutral = append(neutral, hold.fault())
		default:
			card.Faults = append(slices.Clip(card.Faults), hold.fault())
		}
	}

	c := Condition{Status: health.StatusOf(scope, card, node)}
	for _, f := range slices.Concat(c.Status.Faults, neutral) {
		if !f.Fences || mode != Enforce && f.Source != health.SourceOperator {
			continue
		}
		// The XID stands for its recovery action, so that a claim which tolerates XIDs needs nothing more.
		if f.Kind == health.KindRecoveryAction && slices.ContainsFunc(c.Status.Faults, func(f health.Fault) bool { return f.Fences && f.Kind == health.KindXID }) {
			continue
		}
		key, value := taint(f)
		c.Fences = append(c.Fences, Fence{Key: key, Value: value, Fault: f, Evicts: n.Evict && slot.fatal(f)})
	}
	return c
}

func (h Hold) fault() health.Fault {
	detail := api.PlainText(h.Reason, MaxReason)
	if by := api.PlainText(h.By, MaxAuthor); by != "" {
		detail += " (by " + by + ")"
	} else if h.Kind == health.KindVerdict {
		detail += " (by " + h.Name + ")"
	}
	return health.Fault{Kind: h.Kind, Source: health.SourceOperator, Detail: detail, Fences: true, Since: h.Since}
}

func taint(f health.Fault) (key, value string) {
	switch f.Kind {
	case health.KindXID:
		return api.TaintXID, strconv.Itoa(f.Code)
	case health.KindLost, health.KindMissing:
		return api.TaintGPULost, ""
	case health.KindMaintenance:
		return api.TaintMaintenance, ""
	case health.KindCordon:
		return api.TaintCordon, ""
	case health.KindVerdict:
		return api.TaintVerdict, ""
	case health.KindDrill:
		return api.TaintDrill, ""
	default:
		return api.TaintUnhealthy, string(f.Kind)
	}
}

// fatal reports whether f proves that no work on the card can go on. Eviction cannot be undone, so
// the word of one source is not enough where a second could speak.
func (s Slot) fatal(f health.Fault) bool {
	fresh := func(f health.Fault) bool { return f.Fences && !f.Repaired && f.PassingSince.IsZero() }
	switch {
	case !fresh(f):
		return false
	case f.Kind == health.KindLost:
		return s.OffBus || slices.ContainsFunc(s.Health.Faults, func(f health.Fault) bool {
			return fresh(f) && f.Kind == health.KindXID && f.Code == health.XIDFallenOffBus
		})
	case f.Kind == health.KindXID && f.Code == health.XIDUncontained:
		// The GPU may have been reset since, unless the driver still asks for that or we have watched it throughout.
		return f.Raised || !s.Health.HasAction && !s.SawUncontained.IsZero() && !s.SawUncontained.Before(f.Since)
	default:
		return false
	}
}
