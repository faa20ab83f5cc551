package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/pkg/api"
)

// undoTimeout keeps an Unprepare well inside the kubelet's deadline.
const undoTimeout = 20 * time.Second

var errNotUndone = errors.New("a change to a GPU cannot be undone yet")

func changed(d checkpoint.ClaimDevice) bool { return d.Created || d.TimeSlice != 0 }

// takeDown undoes and removes a claim. The caller holds its gate. With [errNotUndone], all that is
// left is a pending record of the devices concerned, which holds them until it has been undone.
func (s *Service) takeDown(ctx context.Context, r *record) error {
	ctx, cancel := context.WithTimeout(ctx, undoTimeout)
	defer cancel()
	var gpus []string
	for _, d := range r.Devices {
		if changed(d) {
			gpus = append(gpus, api.GPUName(d.Name))
		}
	}
	leave, err := s.gpuGates.enterAll(ctx, gpus)
	if err != nil {
		return errors.Join(fmt.Errorf("%w: %w", errNotUndone, err), s.leave(r.Claim, changed))
	}
	defer leave()
	return s.undo(ctx, r)
}

// undo is takeDown for a caller that also holds the gates of the claim's GPUs.
func (s *Service) undo(ctx context.Context, r *record) error {
	last := func(d checkpoint.ClaimDevice) bool { return changed(d) && !s.state.HeldByOthers(d.Name, r.UID) }
	if !slices.ContainsFunc(r.Devices, last) {
		return s.remove(r.UID)
	}
	if err := s.leave(r.Claim, last); err != nil {
		return err
	}
	r = s.record(r.UID)
	failures := map[string]error{}
	var all error
	for _, d := range r.Devices {
		if err := s.undoDevice(ctx, d); err != nil {
			failures[d.Name], all = err, errors.Join(all, fmt.Errorf("%s: %w", d.Name, err))
		}
	}
	if all == nil {
		return s.remove(r.UID)
	}
	return errors.Join(fmt.Errorf("%w: %w", errNotUndone, all), s.leave(r.Claim, func(d checkpoint.ClaimDevice) bool { return failures[d.Name] != nil }))
}

// leave makes the claim a pending one that has only the devices to keep, and no spec.
func (s *Service) leave(claim checkpoint.Claim, keep func(checkpoint.ClaimDevice) bool) error {
	kept := slices.DeleteFunc(slices.Clone(claim.Devices), func(d checkpoint.ClaimDevice) bool { return !keep(d) })
	if !claim.Pending || len(kept) < len(claim.Devices) {
		claim.Pending, claim.Devices = true, kept
		s.noteSoon(claim)
	}
	return s.specs.Remove(claim.UID)
}

func (s *Service) undoDevice(ctx context.Context, d checkpoint.ClaimDevice) error {
	parent := parentOf(s.state.Snapshot(), d.Name)
	if parent.Card == nil {
		return errors.New("NVML does not show the GPU")
	}
	if !d.Created {
		return s.config.Hardware.SetTimeSlice(ctx, parent.Address, 0)
	}
	// A placement also finds a GPU instance that has no compute instance, as a kill may leave it.
	named := func(i gpu.Instance) bool { return i.Name(parent.Name) == d.Name }
	candidates := slices.Concat(parent.Card.Placements, parent.Card.Instances)
	at := slices.IndexFunc(candidates, named)
	if at < 0 || slices.ContainsFunc(parent.Card.Instances, func(i gpu.Instance) bool {
		ours := named(i) && (d.UUID == "" || d.UUID == i.UUID)
		return !ours && i.Scope.Overlaps(candidates[at].Scope)
	}) {
		return nil // Ours is gone, and what is there now is the administrator's.
	}
	return s.config.Hardware.DestroyInstance(ctx, parent.Address, candidates[at])
}

// finishLeaving takes a claim down if it is pending, and reports whether it now holds less.
func (s *Service) finishLeaving(ctx context.Context, uid string) bool {
	before := s.record(uid)
	if before == nil || !before.Pending {
		return false
	}
	s.visit(ctx, uid, func(r *record) {
		if r.Pending && s.takeDown(ctx, r) == nil {
			klog.FromContext(ctx).Info("Undid the changes of a claim that had left", "claim", klog.KRef(r.Namespace, r.Name), "uid", uid, "devices", r.deviceNames())
		}
	})
	after := s.record(uid)
	return after == nil || len(after.Devices) < len(before.Devices)
}

// undoLeftovers undoes what a kill, or a GPU that could not be reached, has left pending.
func (s *Service) undoLeftovers(ctx context.Context) {
	if _, err := s.state.Settled(ctx); err != nil {
		return
	}
	for more := true; more; more = beat.Wait(ctx, s.config.RestoreInterval) {
		for _, uid := range s.uids() {
			s.finishLeaving(ctx, uid)
		}
	}
}
