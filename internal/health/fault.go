package health

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// Fault is something that is wrong with a GPU, or with a part of it.
type Fault struct {
	Kind   Kind
	Code   int
	Scope  gpu.Scope
	Source Source
	Detail string
	// Fences is set if the fault makes the GPU Unhealthy, and not just Degraded.
	Fences bool
	// Fatal is set if the kernel's text called it so.
	Fatal bool

	Since, LastSeen time.Time
	Count           int
	// Renewed is when a repeat last made the fault a new one to an operator, or zero.
	Renewed time.Time

	// An XID leaves nothing that a probe could read, so a passing probe alone does not lift it.
	// One of these three must be set first.

	// Raised says that the driver asked for a recovery action, whose end is then evidence.
	Raised bool
	// Vanished says that the GPU was seen to be gone or to refuse calls, so that an answer from it is evidence.
	Vanished bool
	// Repaired says that the node was rebooted, or the GPU reset, since the fault was last seen.
	Repaired bool

	// PassingSince is when the evidence of repair began, while a repeat offender waits.
	PassingSince time.Time
}

// Is reports whether other is a sighting of the same fault.
func (f Fault) Is(other Fault) bool {
	return f.Kind == other.Kind && f.Code == other.Code && f.Scope == other.Scope
}

// ID names the fault as it is now, so that an operator who clears it clears nothing later or worse.
func (f Fault) ID() string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%s %d %d %d %d %t %d",
		f.Kind, f.Code, f.Scope.Level, f.Scope.GI, f.Scope.CI, f.Fences, latest(f.Since, f.Renewed).UnixNano()))
	return hex.EncodeToString(sum[:6])
}

// Explanation tells an operator about a fault. It holds no counts or times, so that it changes
// only when the fault does.
type Explanation struct {
	Cause, Remedy, ClearedBy string
}

const (
	remedyNone    = "none needed"
	remedyReset   = "reset the GPU"
	remedyReboot  = "reboot the node"
	remedyReplace = "have the GPU serviced"

	clearedByProbe   = "a probe that no longer shows it"
	clearedByAnswer  = "the GPU answering again"
	clearedByQuiet   = "15 minutes of passing probes without a repeat"
	clearedByReset   = "the recovery action going back to none, the end of this GPU's maintenance, or a reboot"
	clearedByReboot  = "the recovery action going back to none, or a reboot"
	clearedByNewCard = "a new card in the slot, or a probe that no longer shows it"

	clearedByOperator = "the removal of the hold"
)

// Explain returns the fault's cause, its remedy and the evidence that lifts it.
func (f Fault) Explain() Explanation {
	e := f.explainKind()
	if f.Scope.Level != gpu.WholeGPU {
		e.Cause += " in " + f.Scope.String()
	}
	if f.Fences && !f.PassingSince.IsZero() {
		e.Remedy, e.ClearedBy = "wait: the GPU looks repaired, but has failed before", "more passing probes"
	}
	return e
}

func (f Fault) explainKind() Explanation {
	switch f.Kind {
	case KindXID:
		return f.explainRepair(fmt.Sprintf("XID %d, %s", f.Code, Lookup(f.Code).Meaning))
	case KindRecoveryAction:
		return f.explainRepair("the driver asks for " + gpu.Action(f.Code).String())
	case KindResetRequired:
		return Explanation{"the driver refuses calls until the GPU is reset", remedyReset, clearedByAnswer}
	case KindLost:
		return Explanation{"the GPU is lost", remedyReboot, clearedByAnswer}
	case KindMissing:
		return Explanation{"the GPU is missing from NVML", "check the kernel log, then " + remedyReboot, clearedByAnswer}
	case KindHung:
		return Explanation{"the GPU does not answer NVML", remedyReboot, clearedByAnswer}
	case KindRemapFailed:
		return Explanation{"a memory row could not be remapped", remedyReplace, clearedByNewCard}
	case KindSRAMThreshold:
		return Explanation{"SRAM errors exceed the threshold", remedyReplace, clearedByNewCard}
	case KindFabricPending:
		return Explanation{"the NVLink fabric is not ready", "start Fabric Manager", clearedByProbe}
	case KindFabricFailed:
		return Explanation{"the GPU failed to join the NVLink fabric", "check Fabric Manager's log", clearedByProbe}
	case KindMaintenance:
		return Explanation{"the GPU is in maintenance", "run gpuward maintenance end", "the end of the maintenance"}
	case KindCordon:
		return Explanation{"cordoned: " + f.Detail, "run kubectl gpuward uncordon", clearedByOperator}
	case KindVerdict:
		return Explanation{"outside verdict: " + f.Detail, "repair the GPU, and have that monitor remove its hold", clearedByOperator}
	case KindDrill:
		return Explanation{"drill: " + f.Detail, remedyNone + ", since the drill ends by itself", "the end of the drill"}
	case KindDriverGone:
		return Explanation{"the NVIDIA driver is unavailable: " + f.Detail, "repair the driver", "the driver answering again"}
	case KindRemapPending:
		return Explanation{"a memory row is waiting to be remapped", remedyReset + " when it is idle", clearedByProbe}
	case KindPagesPending:
		return Explanation{"memory pages are waiting to be retired", remedyReboot + " when it is idle", clearedByProbe}
	case KindSlowdown:
		return Explanation{"sustained hardware slowdown", "check power and cooling", clearedByProbe}
	case KindSingleBitECC:
		return Explanation{"corrected single-bit ECC errors", remedyNone, clearedByQuiet}
	case KindMemoryError:
		return Explanation{"an uncorrected memory error", remedyNone, clearedByQuiet}
	case KindSXid:
		return Explanation{fmt.Sprintf("NVSwitch error SXid %d", f.Code), "check Fabric Manager's log", clearedByQuiet}
	default:
		return Explanation{fmt.Sprintf("%q, recorded by a newer gpuward", f.Kind), remedyReset, clearedByReset}
	}
}

// explainRepair explains the kinds whose remedy depends on the code.
func (f Fault) explainRepair(cause string) Explanation {
	switch {
	case !f.Fences && f.Kind == KindXID:
		return Explanation{cause, remedyNone, clearedByQuiet}
	case !f.Fences:
		return Explanation{cause, "do as the driver asks", clearedByProbe}
	case f.Kind == KindXID && f.Code == XIDFallenOffBus:
		return Explanation{cause, remedyReboot, "the lost GPU answering again, " + clearedByReboot}
	case f.needsReboot():
		return Explanation{cause, remedyReboot, clearedByReboot}
	default:
		return Explanation{cause, remedyReset, clearedByReset}
	}
}

func (f Fault) needsReboot() bool {
	return f.Kind == KindXID && Lookup(f.Code).Class == ClassNeedsReboot ||
		f.Kind == KindRecoveryAction && gpu.Action(f.Code).NeedsReboot()
}

// lasting reports whether the fault is in the card itself, and outlives resets and reboots.
func (f Fault) lasting() bool { return f.Kind == KindRemapFailed || f.Kind == KindSRAMThreshold }

// Absent reports whether the fault says that the GPU is not there.
func (f Fault) Absent() bool { return f.Kind == KindLost || f.Kind == KindMissing }

// Unreachable reports whether no container could use the GPU, even one that tolerates the fault.
func (f Fault) Unreachable() bool {
	return (f.Absent() || f.Kind == KindHung || f.Kind == KindDriverGone) && f.PassingSince.IsZero()
}

// offence reports whether the fault counts against a GPU that keeps failing. Waiting for a
// driver or a fabric is not the GPU's doing.
func (f Fault) offence() bool {
	switch f.Kind {
	case KindMissing, KindFabricPending, KindFabricFailed, KindDriverGone:
		return false
	default:
		return f.Fences
	}
}
