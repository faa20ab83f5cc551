package checkpoint

import (
	"encoding/json"
	"os"
	"time"

	"github.com/gpuward/gpuward/internal/atomicfile"
)

// Health is the health file.
type Health struct {
	BootID string `json:"bootID"`
	// KernelLogCursor is the first record of this boot that has not been judged. It is absent if
	// the log has never been read on this node.
	KernelLogCursor  *uint64   `json:"kernelLogCursor,omitempty"`
	MaintenanceUntil time.Time `json:"maintenanceUntil,omitzero"`
	GPUs             []GPU     `json:"gpus"`
	// Discovered is what NVML showed before a maintenance, in which a restarted plugin cannot ask
	// it. It is a cache, whose form may change with any release.
	Discovered json.RawMessage `json:"discovered,omitempty"`
}

// GPU is one PCI slot, and the health of the card in it.
type GPU struct {
	Address           string    `json:"address"`
	Name              string    `json:"name,omitempty"`
	UUID              string    `json:"uuid,omitempty"`
	Product           string    `json:"product,omitempty"`
	Serial            string    `json:"serial,omitempty"`
	Identified        bool      `json:"identified,omitempty"`
	HasRecoveryAction bool      `json:"hasRecoveryAction,omitempty"`
	Returns           int       `json:"returns,omitempty"`
	LastReturn        time.Time `json:"lastReturn,omitzero"`
	MaintenanceSince  time.Time `json:"maintenanceSince,omitzero"`
	Faults            []Fault   `json:"faults,omitempty"`
	PastFaults        []Fault   `json:"pastFaults,omitempty"`

	// These are the spec of the GPU's object, and how far it has been carried out.
	Holds       []Hold   `json:"holds,omitempty"`
	ClearFaults []string `json:"clearFaults,omitempty"`
	Window      Window   `json:"window,omitzero"`
}

// Hold is a fence that an operator has put up.
type Hold struct {
	Name    string    `json:"name"`
	ID      string    `json:"id,omitempty"`
	Kind    string    `json:"kind"`
	Reason  string    `json:"reason"`
	By      string    `json:"by,omitempty"`
	Seconds int       `json:"seconds,omitempty"`
	Since   time.Time `json:"since"`
	Expired bool      `json:"expired,omitempty"`
}

// Window is a request for maintenance.
type Window struct {
	ID      string    `json:"id"`
	Seconds int       `json:"seconds"`
	Done    bool      `json:"done,omitempty"`
	Ended   time.Time `json:"ended,omitzero"`
	Expired bool      `json:"expired,omitempty"`
}

// Fault is a standing fault or, if it has ended, a past one.
type Fault struct {
	Kind            string    `json:"kind"`
	Code            int       `json:"code,omitempty"`
	GPUInstance     *int      `json:"gpuInstance,omitempty"`
	ComputeInstance *int      `json:"computeInstance,omitempty"`
	SliceStart      int       `json:"sliceStart,omitempty"`
	SliceCount      int       `json:"sliceCount,omitempty"`
	Source          string    `json:"source"`
	Fences          bool      `json:"fences,omitempty"`
	Fatal           bool      `json:"fatal,omitempty"`
	Since           time.Time `json:"since"`
	LastSeen        time.Time `json:"lastSeen"`
	Count           int       `json:"count"`
	Raised          bool      `json:"raised,omitempty"`
	Vanished        bool      `json:"vanished,omitempty"`
	Repaired        bool      `json:"repaired,omitempty"`
	PassingSince    time.Time `json:"passingSince,omitzero"`
	Detail          string    `json:"detail,omitempty"`
	Renewed         time.Time `json:"renewed,omitzero"`
	Ended           time.Time `json:"ended,omitzero"`
}

// LoadHealth reads the health file.
func (d Dir) LoadHealth() (Health, error) { return load[Health](d.Path("health.json")) }

// HasHealth reports whether there is a health file.
func (d Dir) HasHealth() bool {
	_, err := os.Lstat(d.Path("health.json"))
	return err == nil
}

// SaveHealth writes the health file so that it survives a kill. It does not wait for the disk,
// since a verdict waits for it, and GPUs are judged afresh after power loss anyway.
func (d Dir) SaveHealth(health Health) error {
	content, err := encode(health)
	if err != nil {
		return err
	}
	return atomicfile.Write(d.Path("health.json"), content, 0o600)
}

// Names is the names file. It repeats the health file's device names, so that either file can
// be rebuilt from the other.
type Names struct {
	// Devices has the device name for each PCI address.
	Devices map[string]string `json:"devices"`
}

// LoadNames reads the names file.
func (d Dir) LoadNames() (Names, error) { return load[Names](d.Path("names.json")) }

// SaveNames writes the names file so that it survives power loss.
func (d Dir) SaveNames(names Names) error {
	content, err := encode(names)
	if err != nil {
		return err
	}
	return atomicfile.WriteSynced(d.Path("names.json"), content, 0o600)
}
