package health

import (
	"cmp"
	"slices"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// Record is what is known about one card's health. It is a value: its methods and
// [Policy.Judge] return a new one and leave theirs as it was.
type Record struct {
	// Faults are in the order in which they arose.
	Faults []Fault
	// HasAction is set if the last probe read a recovery action.
	HasAction bool
	// Returns counts the times that the card came back from a fence, last at LastReturn.
	Returns    int
	LastReturn time.Time

	// Blind says why we cannot see the card, or is empty.
	Blind    string
	ProbedAt time.Time

	slowSince time.Time
}

// Rebooted returns the record after a reboot. Its faults stand until a probe passes.
func (r Record) Rebooted() Record {
	return r.repaired(func(Fault) bool { return true })
}

// Reset returns the record after an operator has vouched for a GPU reset. Its faults stand until
// a probe passes.
func (r Record) Reset() Record {
	return r.repaired(func(f Fault) bool { return !f.needsReboot() })
}

// ResetBefore is like [Record.Reset] for a reset that was over by t. It does not cover the faults
// that have been seen since.
func (r Record) ResetBefore(t time.Time) Record {
	return r.repaired(func(f Fault) bool { return !f.needsReboot() && f.LastSeen.Before(t) })
}

// Cleared returns the record after an operator has said that the faults with the given IDs are
// over, and whether it has any of them. They stand until a probe passes, but no longer.
func (r Record) Cleared(ids []string) (_ Record, found bool) {
	named := func(f Fault) bool { return slices.Contains(ids, f.ID()) }
	if len(ids) == 0 || !slices.ContainsFunc(r.Faults, named) {
		return r, false
	}
	r.Returns = 0
	return r.repaired(named), true
}

func (r Record) repaired(cures func(Fault) bool) Record {
	r.Faults = slices.Clone(r.Faults)
	for i, f := range r.Faults {
		r.Faults[i].Repaired = f.Repaired || cures(f) && !f.lasting()
	}
	return r
}

// Placed returns the record with each fault in a MIG instance tied to that instance's memory
// slices. A fault in no instance of the card is dropped if it is from before the given time, by
// which a change of layout would have been noticed.
func (r Record) Placed(card *gpu.GPU, before time.Time) Record {
	var faults []Fault
	for _, f := range r.Faults {
		var found bool
		if f.Scope, found = card.Place(f.Scope); found || f.LastSeen.After(before) {
			faults = append(faults, f)
		}
	}
	r.Faults = faults
	return r
}

// Verdict is a summary of health.
type Verdict string

// The verdicts.
const (
	Healthy Verdict = "Healthy"
	// Degraded is noted, and stays in service.
	Degraded Verdict = "Degraded"
	// Unhealthy is fenced.
	Unhealthy Verdict = "Unhealthy"
	// Unknown means that we cannot see, which is no proof of a fault.
	Unknown Verdict = "Unknown"
)

// Status is the health of one part of a GPU.
type Status struct {
	Verdict Verdict
	// Faults has the most telling fault first.
	Faults []Fault
	// Blind says why we cannot see, or is empty.
	Blind string
}

// StatusOf returns the health of scope on a card, given the card's record and the node's.
func StatusOf(scope gpu.Scope, card, node Record) Status {
	s := Status{Verdict: Healthy, Blind: cmp.Or(node.Blind, card.Blind)}
	for _, f := range slices.Concat(card.Faults, node.Faults) {
		if f.Scope.Overlaps(scope) {
			s.Faults = append(s.Faults, f)
		}
	}
	slices.SortStableFunc(s.Faults, func(a, b Fault) int { return a.rank() - b.rank() })
	switch {
	case len(s.Faults) > 0 && s.Faults[0].Fences:
		s.Verdict = Unhealthy
	case s.Blind != "":
		s.Verdict = Unknown
	case len(s.Faults) > 0:
		s.Verdict = Degraded
	}
	return s
}

// rank orders faults by how much they tell an operator. An XID is the cause of most others.
func (f Fault) rank() int {
	switch {
	case !f.Fences:
		return 5
	case !f.PassingSince.IsZero(), f.Kind == KindDrill:
		return 4
	case f.lasting():
		return 0
	case f.Kind == KindXID && f.needsReboot():
		return 1
	case f.Kind == KindXID:
		return 2
	default:
		return 3
	}
}

// Explain explains the verdict. A healthy device needs no explanation.
func (s Status) Explain() Explanation {
	switch s.Verdict {
	case Healthy:
		return Explanation{}
	case Unknown:
		return Explanation{Cause: s.Blind}
	default:
		return s.Faults[0].Explain()
	}
}

// Message is the explanation in one line.
func (s Status) Message() string {
	e := s.Explain()
	if e.Remedy == "" {
		return e.Cause
	}
	return e.Cause + "; remedy: " + e.Remedy
}

func latest(a, b time.Time) time.Time {
	if b.After(a) {
		return b
	}
	return a
}
