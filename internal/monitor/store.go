package monitor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

const writePatience = 2 * time.Second

// store keeps the node's state in the health file and the names file.
type store struct {
	dir checkpoint.Dir
	// write writes the health file, and writing is set until it has returned.
	write   func(checkpoint.Health) error
	writing atomic.Bool
	// keepHealth and keepNames forbid writing that file.
	keepHealth, keepNames bool

	// cursor is the first kernel log record that has not been judged, or nil if none ever was.
	cursor *uint64
	// saved has what the health file holds, at each level of detail.
	saved   map[detail]checkpoint.Health
	names   map[string]string
	failing bool
}

// detail is how much of the state must differ from the file for a write to be worth it.
type detail bool

const (
	// essentials leaves out what changes with every repeat of a fault.
	essentials detail = false
	everything detail = true
)

func newStore(dir checkpoint.Dir, readOnly bool) *store {
	return &store{dir: dir, write: dir.SaveHealth, keepHealth: readOnly, keepNames: readOnly}
}

func (s *store) load(ctx context.Context, bootID string, counters Counters) state.Node {
	// unusable reports on a file that exists, and whether it must be left alone.
	unusable := func(err error, readOnly bool) (keep bool) {
		if !readOnly {
			err = checkpoint.SetAside(err)
		}
		counters.CountDamagedFile()
		klog.FromContext(ctx).Error(err, "Cannot use a state file; rebuilding it from the other one, the kernel log and probes")
		return readOnly || errors.Is(err, checkpoint.ErrUnknownVersion)
	}

	file, err := s.dir.LoadHealth()
	healthMissing := errors.Is(err, fs.ErrNotExist)
	if err != nil && !healthMissing {
		s.keepHealth = unusable(err, s.keepHealth)
		// The verdicts came from this boot's kernel log, so read all of it again.
		file = checkpoint.Health{KernelLogCursor: new(uint64)}
	}
	node := nodeFromFile(file, time.Now())
	s.cursor = file.KernelLogCursor

	names, err := s.dir.LoadNames()
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		s.keepNames = unusable(err, s.keepNames)
	} else {
		s.names = names.Devices
	}
	if healthMissing && s.names != nil {
		s.cursor = new(uint64) // This is not the first start, so the kernel log counts.
	}
	for address, name := range s.names {
		if !slices.ContainsFunc(node.Slots, func(slot state.Slot) bool { return slot.Name == name }) {
			slot := node.Slot(gpu.Address(address))
			slot.Name = cmp.Or(slot.Name, name)
		}
	}

	if node.BootID != "" && node.BootID != bootID {
		s.reboot(ctx, &node, bootID)
	}
	node.BootID = bootID
	restoreDiscovered(&node, file)
	return node
}

func (s *store) reboot(ctx context.Context, node *state.Node, bootID string) {
	klog.FromContext(ctx).Info("The node has rebooted, so passing probes lift earlier faults", "bootID", bootID)
	node.Reboot(bootID)
	if s.cursor != nil {
		s.cursor = new(uint64)
	}
}

// canReplay reports whether a restart would find all the observations again, in the kernel log after the
// saved cursor.
func (s *store) canReplay(observations []health.Observation) bool {
	return s.saved[everything].KernelLogCursor != nil &&
		!slices.ContainsFunc(observations, func(o health.Observation) bool { return o.Source != health.SourceKernelLog })
}

// save writes the health file if it differs from node at the given level of detail. A stuck disk
// holds up one verdict for writePatience, and no later one.
func (s *store) save(ctx context.Context, node *state.Node, level detail) {
	if s.keepHealth || s.writing.Load() || s.dir.HasHealth() && reflect.DeepEqual(s.saved[level], fileFromNode(node, s.cursor, level)) {
		return
	}
	file := fileFromNode(node, s.cursor, everything)
	written := make(chan error, 1)
	s.writing.Store(true)
	go func() {
		err := s.write(file)
		s.writing.Store(false)
		written <- err
	}()
	var err error
	select {
	case err = <-written:
	case <-time.After(writePatience):
		s.saved, err = nil, fmt.Errorf("the disk has not answered for %s", writePatience)
	}
	if err == nil {
		s.saved = map[detail]checkpoint.Health{everything: file, essentials: fileFromNode(node, s.cursor, essentials)}
	} else if !s.failing {
		// The verdicts hold in memory, and the next probe brings the next try.
		klog.FromContext(ctx).Error(err, "Cannot save the health file; a restart would forget verdicts that only an NVML event gave")
	}
	s.failing = err != nil
}

// syncNames keeps the names file up to date. It waits for the disk, so it runs beside the loop.
func (s *store) syncNames(ctx context.Context, devices *state.DeviceState) {
	for failing := false; !s.keepNames; {
		snapshot, err := devices.Settled(ctx)
		if err != nil {
			return
		}
		var retry <-chan time.Time
		if !maps.Equal(s.names, snapshot.Names) {
			if err = s.dir.SaveNames(checkpoint.Names{Devices: snapshot.Names}); err == nil {
				s.names = snapshot.Names
			} else {
				retry = time.After(10 * time.Second)
			}
			if err != nil && !failing {
				// The health file has the names too, unless power is lost as well.
				klog.FromContext(ctx).Error(err, "Cannot save the names file")
			}
			failing = err != nil
		}
		select {
		case <-ctx.Done():
			return
		case <-snapshot.Changed:
		case <-retry:
		}
	}
}
