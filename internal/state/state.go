// Package state holds [DeviceState], where the plugin's services meet: the monitor writes
// verdicts, Prepare reserves devices, and every output reads snapshots.
package state

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/gpuward/gpuward/internal/gpu"
)

// DeviceState holds the allocatable devices, their verdicts and their reservations.
type DeviceState struct {
	mode Mode

	// mu makes a health check and a reservation one step, so that neither a verdict nor a second
	// claim can slip between them. It is never held across I/O.
	mu       sync.Mutex
	snapshot *Snapshot
	changed  chan struct{}
	// holds has the device names of each claim, by UID.
	holds map[string][]string
	// holders has the claims on each device, by device name, but for those with admin access.
	holders map[string]map[string]holder
	// created has the UUID of each MIG device that is gpuward's to destroy, by device name. The UUID
	// is empty while the device is being created.
	created map[string]string
	usage   map[gpu.Address]*usage
}

// New returns a DeviceState that knows no device.
func New(mode Mode) *DeviceState {
	changed := make(chan struct{})
	return &DeviceState{
		mode:     mode,
		snapshot: &Snapshot{Changed: changed},
		changed:  changed,
		holds:    map[string][]string{},
		holders:  map[string]map[string]holder{},
		created:  map[string]string{},
		usage:    map[gpu.Address]*usage{},
	}
}

// Mode returns what is done about health.
func (d *DeviceState) Mode() Mode { return d.mode }

// Update makes node the current state. It keeps no part of node that the caller may change.
func (d *DeviceState) Update(node *Node) {
	d.mu.Lock()
	created := maps.Clone(d.created)
	d.mu.Unlock()
	next := newSnapshot(node, d.mode, created)

	d.mu.Lock()
	defer d.mu.Unlock()
	if !next.sameAs(d.snapshot) {
		close(d.changed)
		d.changed = make(chan struct{})
	}
	next.Changed = d.changed
	d.snapshot = next
}

// Snapshot returns the current state.
func (d *DeviceState) Snapshot() *Snapshot {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.snapshot
}

// Await returns the first snapshot for which done is true.
func (d *DeviceState) Await(ctx context.Context, done func(*Snapshot) bool) (*Snapshot, error) {
	for {
		s := d.Snapshot()
		if done(s) {
			return s, nil
		}
		select {
		case <-ctx.Done():
			return s, ctx.Err()
		case <-s.Changed:
		}
	}
}

// Settled returns the first snapshot that is settled.
func (d *DeviceState) Settled(ctx context.Context) (*Snapshot, error) {
	return d.Await(ctx, func(s *Snapshot) bool { return s.Settled })
}

// usage is one GPU's unbroken series of process lists.
type usage struct {
	first, last time.Time
	lastBusy    map[gpu.Scope]time.Time
}

// NoteUsage records where a GPU ran processes at the given time. Not knowing counts as busy.
func (d *DeviceState) NoteUsage(address gpu.Address, u gpu.Usage, at time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !u.Known {
		delete(d.usage, address)
		return
	}
	if d.usage[address] == nil {
		d.usage[address] = &usage{first: at, lastBusy: map[gpu.Scope]time.Time{}}
	}
	d.usage[address].last = at
	for _, scope := range u.Busy {
		d.usage[address].lastBusy[scope] = at
	}
}

// IdleFor returns how long NVML has shown no process in scope, counting from since at the earliest.
func (d *DeviceState) IdleFor(address gpu.Address, scope gpu.Scope, since time.Time) time.Duration {
	d.mu.Lock()
	defer d.mu.Unlock()
	u := d.usage[address]
	if u == nil {
		return 0
	}
	idle := min(u.last.Sub(since), u.last.Sub(u.first))
	for busy, at := range u.lastBusy {
		if busy.Overlaps(scope) {
			idle = min(idle, u.last.Sub(at))
		}
	}
	return max(idle, 0)
}
