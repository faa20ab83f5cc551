package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/gpuward/gpuward/pkg/api"
)

const (
	nvidiaFile = "checkpoint.json"
	// nvidiaMaxFileSize is larger than ours, since that one file holds every claim twice.
	nvidiaMaxFileSize = 64 << 20
)

// These types are the part of the checkpoint of NVIDIA's plugin that a take-over needs. Its
// checksums cover Go structs and not bytes, so no other program can verify them.
type (
	nvidiaCheckpoint struct {
		V1, V2 *struct {
			NodeBootID     string
			PreparedClaims map[string]nvidiaClaim
		}
	}
	nvidiaClaim struct {
		CheckpointState, Namespace, Name string
		Status                           struct {
			Allocation struct {
				Devices struct{ Results []nvidiaResult }
			}
		}
		PreparedDevices []struct {
			Devices     []struct{ GPU, MIG, VFIO *nvidiaDevice }
			ConfigState struct {
				MPSControlDaemonID           string
				MPSApplied, TimeSliceApplied bool
			}
		}
	}
	nvidiaResult struct {
		Driver, Device, ShareID string
		AdminAccess             bool
	}
	nvidiaDevice struct {
		Info     struct{ UUID string }
		Concrete struct{ MIGUUID string }
		Device   struct {
			DeviceName   string
			CDIDeviceIDs []string
		}
	}
)

// LoadNVIDIA returns the claims that NVIDIA's plugin has prepared, and whether it has left a
// checkpoint. Those of another boot have only their UID and that boot's ID. The error names each
// claim that cannot be adopted: one whose clean-up we could not do, or whose CDI ID is not what
// cdiID returns.
func (d Dir) LoadNVIDIA(bootID string, cdiID func(uid, device string) string) (claims []Claim, found bool, err error) {
	content, err := readLimited(d.Path(nvidiaFile), nvidiaMaxFileSize)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, false, nil
	}
	var file nvidiaCheckpoint
	if err == nil {
		err = json.Unmarshal(content, &file)
	}
	if file.V2 == nil {
		file.V2 = file.V1
	}
	if err == nil && file.V2 == nil {
		err = errors.New("it has neither a v1 nor a v2 section")
	}
	if err != nil {
		return nil, true, &FileError{d.Path(nvidiaFile), fmt.Errorf("%w: %w", ErrDamaged, err)}
	}

	var refusals []string
	for _, uid := range slices.Sorted(maps.Keys(file.V2.PreparedClaims)) {
		if boot := file.V2.NodeBootID; boot != "" && boot != bootID {
			if ValidUID(uid) {
				claims = append(claims, Claim{UID: uid, BootID: boot})
			}
			continue
		}
		theirs := file.V2.PreparedClaims[uid]
		if theirs.CheckpointState == "PrepareStarted" {
			continue // No container has it, and the kubelet will ask again.
		}
		claim, obstacle := theirs.adopt(uid, cdiID)
		if obstacle != "" {
			refusals = append(refusals, fmt.Sprintf("claim %q %s", uid, obstacle))
		}
		claim.BootID = bootID
		claims = append(claims, claim)
	}
	if refusals != nil {
		return nil, true, fmt.Errorf("cannot take over from NVIDIA's plugin: %s. Run NVIDIA's plugin on this node until the pods of these claims have ended, or drain and reboot the node",
			strings.Join(refusals, "; "))
	}
	return claims, true, nil
}

func (c nvidiaClaim) adopt(uid string, cdiID func(uid, device string) string) (claim Claim, obstacle string) {
	claim = Claim{UID: uid, Namespace: c.Namespace, Name: c.Name, Adopted: true}
	results := c.Status.Allocation.Devices.Results
	if !ValidUID(uid) {
		return claim, "has an invalid UID"
	}
	for _, group := range c.PreparedDevices {
		if group.ConfigState.MPSApplied || group.ConfigState.MPSControlDaemonID != "" {
			return claim, "uses MPS"
		}
		for _, prepared := range group.Devices {
			var device *nvidiaDevice
			var uuid string
			switch {
			case prepared.GPU != nil:
				device, uuid = prepared.GPU, prepared.GPU.Info.UUID
			case prepared.MIG != nil:
				device, uuid = prepared.MIG, prepared.MIG.Concrete.MIGUUID
			case prepared.VFIO != nil:
				return claim, "uses VFIO passthrough"
			default:
				return claim, "has a device of an unknown kind"
			}
			name := device.Device.DeviceName
			if !slices.Equal(device.Device.CDIDeviceIDs, []string{cdiID(uid, name)}) {
				return claim, fmt.Sprintf("has the CDI IDs %q of another release", device.Device.CDIDeviceIDs)
			}
			uses := slices.DeleteFunc(slices.Clone(results), func(r nvidiaResult) bool { return r.Driver != api.DriverName || r.Device != name })
			adopted := ClaimDevice{Name: name, UUID: uuid}
			adopted.Shared = slices.ContainsFunc(uses, func(r nvidiaResult) bool { return r.ShareID != "" })
			adopted.AdminAccess = len(uses) > 0 && !slices.ContainsFunc(uses, func(r nvidiaResult) bool { return !r.AdminAccess })
			if group.ConfigState.TimeSliceApplied && prepared.GPU != nil && !adopted.AdminAccess {
				adopted.TimeSlice = UnknownTimeSlice
			}
			claim.Devices = append(claim.Devices, adopted)
		}
	}
	return claim, ""
}

// RetireNVIDIA renames NVIDIA's checkpoint once its claims have records. Left in place, it would
// bring back claims that have since ended, for us and for NVIDIA's plugin after a move back.
func (d Dir) RetireNVIDIA() error {
	return os.Rename(d.Path(nvidiaFile), d.Path(nvidiaFile+".adopted"))
}
