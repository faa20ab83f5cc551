package prepare

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/pkg/api"
)

// Hardware changes GPUs. The changes to one GPU are made in the order of the calls, even if a
// caller has given up. An error of the class [gpu.Unchanged] leaves nothing to undo.
type Hardware interface {
	// CreateInstance and DestroyInstance return when the state shows the new layout.
	CreateInstance(ctx context.Context, address gpu.Address, placement gpu.Instance) error
	DestroyInstance(ctx context.Context, address gpu.Address, placement gpu.Instance) error
	SetTimeSlice(ctx context.Context, address gpu.Address, level int) error
}

// gpusToChange returns the GPUs that the requests may change. A plain claim has none.
func gpusToChange(requests []state.Request) []string {
	var gpus []string
	for _, r := range requests {
		if name := api.GPUName(r.Device); !r.Admin && (r.TimeSlice != 0 || name != r.Device) {
			gpus = append(gpus, name)
		}
	}
	return gpus
}

// change brings the reserved devices into the state that claim describes, and updates both with the
// MIG devices that it creates. The caller holds the gates of the claim and of its GPUs.
func (s *Service) change(ctx context.Context, claim *checkpoint.Claim, earlier *record, devices []state.Device) error {
	// done is the claim with only the changes that have been begun.
	done := *claim
	done.Devices, done.Pending = slices.Clone(claim.Devices), earlier == nil
	var needed []int
	for i, d := range claim.Devices {
		was, had := earlier.device(d.Name)
		claim.Devices[i].Created = d.Created || was.Created && was.UUID == d.UUID
		first := !slices.ContainsFunc(needed, func(j int) bool { return claim.Devices[j].Name == d.Name })
		// A GPU that was reset has forgotten its time slice, so a repeated Prepare sets it again.
		if !devices[i].Exists() || d.TimeSlice != 0 && !s.state.HeldByOthers(d.Name, claim.UID) {
			done.Devices[i].Created, done.Devices[i].TimeSlice = false, 0
			if had {
				done.Devices[i] = was
			}
			if first {
				needed = append(needed, i)
			}
		}
	}

	for _, i := range needed {
		before, intent := done.Devices[i], claim.Devices[i]
		if intent.Created {
			intent.UUID = ""
		}
		done.Devices[i] = intent
		if err := s.note(done); err != nil {
			return fmt.Errorf("save the claim's record: %w", err)
		}
		if err := s.changeDevice(ctx, intent, before, devices[i]); err != nil {
			if failure, ok := errors.AsType[*gpu.Error](err); ok && failure.Class == gpu.Unchanged {
				done.Devices[i] = before
				s.noteSoon(done)
			}
			return fmt.Errorf("%s: %w", intent.Name, err)
		}
	}

	snapshot := s.state.Snapshot()
	for i, d := range devices {
		if d.Exists() {
			continue
		}
		if devices[i], _ = snapshot.Device(d.Name); !devices[i].Exists() {
			return fmt.Errorf("%s was created, but NVML does not show it", d.Name)
		}
		claim.Devices[i].UUID = devices[i].UUID
	}
	return nil
}

func (s *Service) changeDevice(ctx context.Context, intent, before checkpoint.ClaimDevice, device state.Device) error {
	if !intent.Created {
		if err := s.config.Hardware.SetTimeSlice(ctx, device.Address, intent.TimeSlice); err != nil {
			return fmt.Errorf("set the time slice: %w", err)
		}
		return nil
	}
	if before.Created && before.UUID == "" {
		// An earlier try may have got as far as the GPU instance.
		if err := s.config.Hardware.DestroyInstance(ctx, device.Address, *device.Instance); err != nil {
			return fmt.Errorf("destroy the remains of the MIG device: %w", err)
		}
	}
	if err := s.config.Hardware.CreateInstance(ctx, device.Address, *device.Instance); err != nil {
		return fmt.Errorf("create the MIG device: %w", err)
	}
	return nil
}

// note makes claim the claim's record, unless it cannot be saved.
func (s *Service) note(claim checkpoint.Claim) error {
	if err := s.config.Dir.SaveClaim(claim); err != nil {
		return err
	}
	claim.Devices = slices.Clone(claim.Devices)
	s.track(&record{Claim: claim, since: time.Now()})
	return nil
}

// noteSoon makes claim the claim's record, which is saved later if it cannot be now.
func (s *Service) noteSoon(claim checkpoint.Claim) {
	if s.note(claim) != nil {
		claim.Devices = slices.Clone(claim.Devices)
		s.track(&record{Claim: claim, since: time.Now(), unsaved: true})
	}
}

// device returns the record's entry for a device. A nil record has none.
func (r *record) device(name string) (checkpoint.ClaimDevice, bool) {
	if r != nil {
		if i := slices.IndexFunc(r.Devices, func(d checkpoint.ClaimDevice) bool { return d.Name == name && !d.AdminAccess }); i >= 0 {
			return r.Devices[i], true
		}
	}
	return checkpoint.ClaimDevice{}, false
}
