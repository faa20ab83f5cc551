package state

import (
	"fmt"
	"slices"

	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/pkg/api"
)

// Claim identifies a ResourceClaim. One that was recovered from a damaged file may lack its name.
type Claim struct {
	UID, Namespace, Name string
}

func (c Claim) String() string {
	if c.Name == "" {
		return "with UID " + c.UID
	}
	return fmt.Sprintf("%s/%s (UID %s)", c.Namespace, c.Name, c.UID)
}

// Request asks for one device.
type Request struct {
	Device string
	// Admin asks to look at the device, whoever holds it and however sick it is.
	Admin bool
	// Shared lets other claims have the device too, if they are shared and ask for the same TimeSlice.
	Shared    bool
	TimeSlice int
	// Created says that gpuward creates the MIG device, and UUID is the device's once it has.
	// [DeviceState.Reserve] finds that out for itself.
	Created bool
	UUID    string
	// Tolerates reports whether the claim accepts a fence. Nil accepts none.
	Tolerates func(Fence) bool
}

// holder is a claim on one device.
type holder struct {
	Claim
	shared    bool
	timeSlice int
}

// FencedError refuses a device because of a fault.
type FencedError struct {
	Device Device
	Fault  health.Fault
}

func (e *FencedError) Error() string {
	why := e.Fault.Explain()
	if e.Fault.Kind == health.KindCordon {
		return fmt.Sprintf("%s (%s) is %s. Delete this pod to have it scheduled on another GPU.", e.Device.Name, e.Device.UUID, why.Cause)
	}
	return fmt.Sprintf("%s (%s) is unhealthy: %s. Delete this pod to have it scheduled on another GPU. To repair the node: %s.",
		e.Device.Name, e.Device.UUID, why.Cause, why.Remedy)
}

// HeldError refuses a device because another claim holds it.
type HeldError struct {
	Device string
	Holder Claim
	// OtherConfig is set if the claims could share the device, but for their configs.
	OtherConfig bool
}

func (e *HeldError) Error() string {
	if e.OtherConfig {
		return fmt.Sprintf("%s is shared with claim %s, which has another time slice. Claims that share a GPU need the same config.", e.Device, e.Holder)
	}
	return fmt.Sprintf("%s is still held by claim %s. It is freed when that claim's containers have stopped, and this pod then starts by itself.",
		e.Device, e.Holder)
}

// Reserve checks that the claim may have all the requested devices now, and holds them for it.
// It returns them in the order of the requests, with the snapshot that they are from. It checks
// health again for a claim that it has seen, and a refusal changes nothing.
func (d *DeviceState) Reserve(claim Claim, requests []Request) ([]Device, *Snapshot, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	requests = slices.Clone(requests)
	devices := make([]Device, len(requests))
	for i, r := range requests {
		device, found := d.snapshot.Device(r.Device)
		if parent, _ := d.snapshot.Device(api.GPUName(r.Device)); !found && parent.Name != "" && parent.GPU == nil {
			device = parent // Its MIG devices are not known until NVML shows the GPU.
		} else if !found {
			return nil, nil, fmt.Errorf("%s is not a device of this node. Delete this pod to have it scheduled on another GPU", r.Device)
		}
		if err := r.admit(device); err != nil {
			return nil, nil, err
		}
		if err := d.vacant(claim, r, device); err != nil {
			return nil, nil, err
		}
		if _, ours := d.created[r.Device]; device.Exists() && !ours {
			device.Dynamic = false // Someone else has created it since the snapshot was taken.
		}
		if device.Dynamic {
			requests[i].Created, requests[i].UUID = true, device.Instance.UUID
		}
		devices[i] = device
	}
	d.hold(claim, requests)
	return devices, d.snapshot, nil
}

// vacant returns an error if another claim is in the way of the request.
func (d *DeviceState) vacant(claim Claim, r Request, device Device) error {
	if r.Admin && !device.Exists() {
		return fmt.Errorf("%s exists only while another claim has it, and a claim with admin access creates nothing", r.Device)
	}
	if _, holds := d.holders[r.Device][claim.UID]; holds || r.Admin {
		return nil
	}
	// The holders of a device agree with each other, so one speaks for all.
	for _, h := range d.holders[r.Device] {
		if share := r.Shared && h.shared; !share || r.TimeSlice != h.timeSlice {
			return &HeldError{r.Device, h.Claim, share}
		}
		return nil
	}
	for _, other := range d.snapshot.Devices {
		if device.Dynamic && other.Address == device.Address && other.Scope().Overlaps(device.Scope()) {
			for _, h := range d.holders[other.Name] {
				return &HeldError{Device: fmt.Sprintf("%s, which overlaps %s,", other.Name, r.Device), Holder: h.Claim}
			}
		}
	}
	return nil
}

func (r Request) admit(device Device) error {
	accepts := func(f Fence) bool {
		return device.GPU != nil && !f.Fault.Unreachable() && (r.Admin || r.Tolerates != nil && r.Tolerates(f))
	}
	if i := slices.IndexFunc(device.Fences, func(f Fence) bool { return !accepts(f) }); i >= 0 {
		return &FencedError{device, device.Fences[i].Fault}
	}
	if device.GPU == nil {
		return fmt.Errorf("%s (%s) is not available yet: %s. This pod starts by itself when it is", device.Name, device.UUID, device.Status.Message())
	}
	return nil
}

// Restore holds devices for a claim that was prepared earlier, in place of what it held. It
// checks nothing: the claim's containers may be running.
func (d *DeviceState) Restore(claim Claim, requests []Request) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.hold(claim, requests)
}

// Holders returns the claims that hold a device, in no order. Admin access holds nothing.
func (d *DeviceState) Holders(device string) []Claim {
	d.mu.Lock()
	defer d.mu.Unlock()
	var claims []Claim
	for _, h := range d.holders[device] {
		claims = append(claims, h.Claim)
	}
	return claims
}

// HeldByOthers reports whether any claim but the one with the given UID holds a device.
func (d *DeviceState) HeldByOthers(device, uid string) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	_, holds := d.holders[device][uid]
	return len(d.holders[device]) > 1 || len(d.holders[device]) == 1 && !holds
}

// Release frees what the claim with the given UID holds.
func (d *DeviceState) Release(uid string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.release(uid)
}

func (d *DeviceState) hold(claim Claim, requests []Request) {
	d.release(claim.UID)
	for _, r := range requests {
		if r.Admin {
			continue
		}
		if d.holders[r.Device] == nil {
			d.holders[r.Device] = map[string]holder{}
		}
		d.holders[r.Device][claim.UID] = holder{claim, r.Shared, r.TimeSlice}
		if r.Created {
			d.created[r.Device] = r.UUID
		}
		d.holds[claim.UID] = append(d.holds[claim.UID], r.Device)
	}
}

func (d *DeviceState) release(uid string) {
	for _, device := range d.holds[uid] {
		if delete(d.holders[device], uid); len(d.holders[device]) == 0 {
			delete(d.holders, device)
			delete(d.created, device)
		}
	}
	delete(d.holds, uid)
}
