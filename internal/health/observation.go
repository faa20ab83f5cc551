// Package health decides what is wrong with a GPU. Sources send [Observation]s on a [Channel],
// and [Policy.Judge], a pure function, folds them into a [Record] of standing faults.
//
// A fault is lifted only by the evidence that it names. Silence and failed queries are no evidence.
package health

import (
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// Kind is a kind of observation, and of the fault that it leaves. The values are stored, and
// are published in taints and metrics.
type Kind string

// Kinds that can fence a GPU.
const (
	KindXID            Kind = "xid"
	KindRecoveryAction Kind = "recovery-action"
	KindResetRequired  Kind = "reset-required"
	KindLost           Kind = "lost"
	KindMissing        Kind = "missing"
	KindHung           Kind = "hung"
	KindRemapFailed    Kind = "remap-failed"
	KindSRAMThreshold  Kind = "sram-threshold"
	KindFabricPending  Kind = "fabric-pending"
	KindFabricFailed   Kind = "fabric-failed"
	// KindDriverGone is the all-unhealthy event.
	KindDriverGone Kind = "driver-gone"
)

// Kinds that stand for an operator's fence. No [Record] keeps them.
const (
	KindMaintenance Kind = "maintenance"
	KindCordon      Kind = "cordon"
	KindVerdict     Kind = "verdict"
	KindDrill       Kind = "drill"
)

// Kinds that leave a GPU in service, as Degraded.
const (
	KindRemapPending Kind = "remap-pending"
	KindPagesPending Kind = "pages-pending"
	KindSlowdown     Kind = "slowdown"
	KindSingleBitECC Kind = "single-bit-ecc"
	KindMemoryError  Kind = "memory-error"
	KindSXid         Kind = "sxid"
)

// Kinds that are never faults.
const (
	// KindProbe carries the Reading of a GPU that answered.
	KindProbe Kind = "probe"
	// KindBlind says that we cannot see, and why.
	KindBlind Kind = "blind"
)

// Source is where an observation came from.
type Source string

// The sources.
const (
	SourceEvent     Source = "nvml-event"
	SourceProbe     Source = "nvml-probe"
	SourceKernelLog Source = "kernel-log"
	SourceSysfs     Source = "sysfs"
	SourceOperator  Source = "operator"
	SourceTakeOver  Source = "take-over"
)

// Subject is what an observation is about: a MIG instance, a GPU or, if zero, all GPUs.
type Subject struct {
	Address gpu.Address
	// UUID is empty if the source knows only the slot.
	UUID  string
	Scope gpu.Scope
}

// Fact is what a source saw. Equal facts are merged.
type Fact struct {
	Subject
	Kind   Kind
	Source Source
	// Code is the XID, the SXid or the recovery action.
	Code int
	// Fatal is set if the kernel's own text calls the error fatal.
	Fatal   bool
	Reading gpu.Reading
	// Detail says why we cannot see: for KindBlind, for KindDriverGone, and for a KindProbe that
	// could not have shown a fault. It must not vary between repeats.
	Detail string
}

// Observation is a fact that was seen Count times, last at At. A probe's time is when it began,
// so that it cannot vouch for anything that happened while it ran.
type Observation struct {
	Fact
	At    time.Time
	Count int
}
