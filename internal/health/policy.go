package health

import (
	"slices"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

const (
	// disputeWindow is how long after a disputed XID the recovery action is taken as its result.
	disputeWindow = time.Minute
	// quietPeriod is how long a one-off error keeps a GPU Degraded.
	quietPeriod = 15 * time.Minute
	// renewAfter is how long repeats of an XID count as one fault. Each renewal costs an API write.
	renewAfter = time.Minute
	// maxRecoveryDelay caps a repeat offender's wait.
	maxRecoveryDelay = time.Hour
	// forgiveAfter is the time in service that ends a GPU's history of returns.
	forgiveAfter = 24 * time.Hour
)

// Policy holds the settings under which observations are judged.
type Policy struct {
	Overrides Overrides
	// WaitForFabric fences a GPU until its NVLink fabric is up.
	WaitForFabric bool
	// Settle is how long after a fault's last sighting a probe must begin to count against it.
	// It covers the lag of the recovery action, and of one source behind another.
	Settle time.Duration
	// Sustained is how long a slowdown must last to be noted.
	Sustained time.Duration
	// RecoveryDelay is how long a GPU must pass probes before its second return. Each later
	// return doubles it.
	RecoveryDelay time.Duration
}

// Judge returns r after o. It is a pure function.
func (p Policy) Judge(r Record, o Observation) Record {
	r.Faults = slices.Clone(r.Faults)
	switch o.Kind {
	case KindBlind:
		if o.At.After(r.ProbedAt) {
			r.Blind = o.Detail
		}
	case KindProbe:
		if !o.At.Before(r.ProbedAt) {
			p.probe(&r, o)
		}
	case KindXID:
		p.xid(&r, o)
	case KindRecoveryAction:
		r.action(o, gpu.Action(o.Code))
	case KindLost, KindMissing, KindResetRequired:
		symptom := *r.raise(o, o.Kind, 0, true)
		for i, f := range r.Faults {
			r.Faults[i].Vanished = f.Vanished || symptom.endsWith(f)
		}
	case KindHung, KindDriverGone:
		r.raise(o, o.Kind, 0, true)
	default:
		r.raise(o, o.Kind, o.Code, false)
	}
	return r
}

// Review returns r with its faults as this policy would have judged them, so that a changed
// override takes effect on a saved record.
func (p Policy) Review(r Record) Record {
	r.Faults = slices.DeleteFunc(slices.Clone(r.Faults), func(f Fault) bool {
		if f.Kind != KindXID {
			return (f.Kind == KindFabricPending || f.Kind == KindFabricFailed) && f.Fences && !p.WaitForFabric
		}
		class := p.Overrides.class(f.Code)
		return class == ClassHarmless || class == ClassUnknown
	})
	for i, f := range r.Faults {
		switch class := p.Overrides.class(f.Code); {
		case f.Kind != KindXID || f.Raised:
		case !class.fencesAlone(f.Fatal):
			r.Faults[i].Fences = false
		case !class.disputed():
			r.Faults[i].Fences = true
		}
	}
	return r
}

func (p Policy) xid(r *Record, o Observation) {
	class := p.Overrides.class(o.Code)
	if class == ClassHarmless || class == ClassUnknown {
		return
	}
	raised := r.standing(Fault.fencingAction)
	fences := class.fencesAlone(o.Fatal)
	if class.disputed() && (r.HasAction || raised) {
		fences = raised
	}
	sameFence := func(f Fault) bool { return f.Fences && f.Kind == KindXID && f.Code == o.Code && f.Scope == o.Scope }
	if !fences && slices.ContainsFunc(r.Faults, sameFence) && !r.standing(sameFence) {
		return // What would not fence by itself must not void the evidence of a repair.
	}
	f := r.raise(o, KindXID, o.Code, fences)
	f.Fatal = f.Fatal || o.Fatal
	f.Raised, f.Vanished = raised, r.standing(func(symptom Fault) bool { return symptom.endsWith(*f) })
}

// action records that the driver asks for a.
func (r *Record) action(o Observation, a gpu.Action) {
	if a == gpu.ActionNone {
		return
	}
	fences := a.NeedsReset() || a.NeedsReboot()
	r.raise(o, KindRecoveryAction, int(a), fences)
	if !fences {
		return
	}
	for i := range r.Faults {
		if f := &r.Faults[i]; f.Kind == KindXID && (f.Fences || f.inDispute(o.At)) {
			f.Fences, f.Raised, f.PassingSince = true, true, time.Time{}
		}
	}
}

// endsWith reports whether the end of f, which probes can see, is also the end of the XID.
func (f Fault) endsWith(xid Fault) bool {
	return xid.Kind == KindXID && (f.Absent() && xid.Code == XIDFallenOffBus || f.Kind == KindResetRequired && !xid.needsReboot())
}

func (f Fault) fencingAction() bool { return f.Kind == KindRecoveryAction && f.Fences }

// mayNeedRepair reports whether the driver asks for a reset, a reboot or something that is new to us.
func mayNeedRepair(reading gpu.Reading) bool {
	a := reading.Action
	return reading.HasAction && a != gpu.ActionNone && a != gpu.ActionDrainP2P && a != gpu.ActionRecoverIMEX
}

func (f Fault) inDispute(now time.Time) bool {
	return f.Kind == KindXID && !f.Repaired && Lookup(f.Code).Class.disputed() && now.Sub(f.LastSeen) <= disputeWindow
}

// levels returns what a probe says about each kind of fault that it can read directly.
func levels(reading gpu.Reading) map[Kind]gpu.Flag {
	return map[Kind]gpu.Flag{
		KindRemapFailed:   reading.RemapFailed,
		KindSRAMThreshold: reading.SRAMExceeded,
		KindFabricPending: reading.FabricPending,
		KindFabricFailed:  reading.FabricFailed,
		KindRemapPending:  reading.RemapPending,
		KindPagesPending:  reading.PagesPending,
		KindSlowdown:      reading.Slowdown,
	}
}

func (p Policy) probe(r *Record, o Observation) {
	reading := o.Reading
	r.ProbedAt, r.Blind, r.HasAction = o.At, o.Detail, reading.HasAction
	if reading.HasAction {
		r.action(o, reading.Action)
	} else {
		for i, f := range r.Faults {
			// The driver that was to decide has stopped saying.
			r.Faults[i].Fences = f.Fences || f.inDispute(o.At) && Lookup(f.Code).Class.fencesAlone(f.Fatal)
		}
	}

	if reading.Slowdown != gpu.Yes {
		r.slowSince = time.Time{}
	} else if r.slowSince.IsZero() {
		r.slowSince = o.At
	}
	for _, level := range []struct {
		kind         Kind
		seen, fences bool
	}{
		{KindRemapFailed, reading.RemapFailed == gpu.Yes, true},
		{KindSRAMThreshold, reading.SRAMExceeded == gpu.Yes, true},
		{KindFabricPending, reading.FabricPending == gpu.Yes && p.WaitForFabric, true},
		{KindFabricFailed, reading.FabricFailed == gpu.Yes, p.WaitForFabric},
		{KindRemapPending, reading.RemapPending == gpu.Yes, false},
		{KindPagesPending, reading.PagesPending == gpu.Yes, false},
		{KindSlowdown, reading.Slowdown == gpu.Yes && o.At.Sub(r.slowSince) >= p.Sustained, false},
	} {
		if level.seen {
			r.raise(o, level.kind, 0, level.fences)
		}
	}
	p.lift(r, o)
	if reading.HasAction && !mayNeedRepair(reading) && !r.standing(Fault.fencingAction) {
		p.reconsider(r, o.At)
	}
}

// reconsider corrects the XIDs that were judged without knowing that, at the given time, the driver
// asked for no repair. The order in which sources report then makes no difference.
func (p Policy) reconsider(r *Record, at time.Time) {
	for i := range r.Faults {
		switch f := &r.Faults[i]; {
		case f.Kind != KindXID:
		case f.LastSeen.After(at):
			f.Raised = false // That action had ended before the XID came.
		case !f.Raised && p.Overrides.class(f.Code).disputed() && at.Sub(f.LastSeen) >= p.Settle:
			f.Fences = false
		}
	}
}

// lift drops the faults that the probe o is evidence against, once a repeat offender has waited.
func (p Policy) lift(r *Record, o Observation) {
	wasOffender := slices.ContainsFunc(r.Faults, Fault.offence)
	// The probe may have read "no action" just before the driver asked for one.
	asking := slices.ContainsFunc(r.Faults, func(f Fault) bool { return f.fencingAction() && !p.refutes(o, f) })
	var standing []Fault
	for _, f := range r.Faults {
		if !p.refutes(o, f) || asking && f.Kind == KindXID && f.Fences {
			f.PassingSince = time.Time{}
			standing = append(standing, f)
			continue
		}
		if f.PassingSince.IsZero() {
			f.PassingSince = o.At
		}
		if f.offence() && o.At.Sub(f.PassingSince) < p.delay(*r, f.Since) {
			standing = append(standing, f)
		}
	}
	if wasOffender && !slices.ContainsFunc(standing, Fault.offence) {
		r.Returns, r.LastReturn = r.recentReturns(o.At)+1, o.At
	}
	r.Faults = standing
}

// refutes reports whether the probe o is evidence that f is over.
func (p Policy) refutes(o Observation, f Fault) bool {
	reading, age := o.Reading, o.At.Sub(f.LastSeen)
	if age <= 0 || age < p.Settle && !f.Repaired {
		return false
	}
	if flag, isLevel := levels(reading)[f.Kind]; isLevel {
		return flag == gpu.No || flag == gpu.Unread && f.Repaired
	}
	switch f.Kind {
	case KindLost, KindMissing, KindHung, KindResetRequired, KindDriverGone:
		return true
	case KindRecoveryAction:
		if !reading.HasAction {
			return f.Repaired
		}
		// Another fencing action takes this one's place. One that is new to us may be as bad.
		a := reading.Action
		return int(a) != f.Code && (!f.Fences || !mayNeedRepair(reading) || a.NeedsReset() || a.NeedsReboot())
	default:
		if !f.Fences {
			return f.Repaired || age >= quietPeriod
		}
		return !mayNeedRepair(reading) && (f.Repaired || f.Vanished || f.Raised && reading.HasAction)
	}
}

// delay returns how long a GPU that failed at the given time must pass probes before it returns.
func (p Policy) delay(r Record, failed time.Time) time.Duration {
	var delay time.Duration
	for range r.recentReturns(failed) {
		delay = min(max(2*delay, p.RecoveryDelay), max(maxRecoveryDelay, p.RecoveryDelay))
	}
	return delay
}

func (r Record) recentReturns(now time.Time) int {
	if now.Sub(r.LastReturn) > forgiveAfter {
		return 0
	}
	return r.Returns
}

// standing reports whether a fault that matches has no evidence against it.
func (r Record) standing(matches func(Fault) bool) bool {
	return slices.ContainsFunc(r.Faults, func(f Fault) bool { return matches(f) && f.PassingSince.IsZero() && !f.Repaired })
}

// raise records a sighting of a fault and returns the fault. A sighting never weakens a fault,
// and voids any evidence of its repair.
func (r *Record) raise(o Observation, kind Kind, code int, fences bool) *Fault {
	i := slices.IndexFunc(r.Faults, func(f Fault) bool { return f.Kind == kind && f.Code == code && f.Scope == o.Scope })
	if i < 0 {
		i = len(r.Faults)
		r.Faults = append(r.Faults, Fault{Kind: kind, Code: code, Scope: o.Scope, Source: o.Source, Since: o.At})
	}
	f := &r.Faults[i]
	if f.Repaired || kind == KindXID && f.Fences && o.At.Sub(latest(f.Since, f.Renewed)) > renewAfter {
		f.Renewed = o.At
	}
	f.Fences = f.Fences || fences
	f.LastSeen = latest(f.LastSeen, o.At)
	f.Count += max(o.Count, 1)
	f.Repaired, f.PassingSince = false, time.Time{}
	if kind == KindDriverGone {
		f.Detail = o.Detail
	}
	return f
}
