package prepare

import (
	"errors"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/utils/ptr"

	"github.com/gpuward/gpuward/internal/cdi"
	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/pkg/api"
)

type result = resourceapi.DeviceRequestAllocationResult

// plan returns the claim's results for this driver, and what each of them asks of its device. It
// looks at nothing but the claim.
func (s *Service) plan(claim *resourceapi.ResourceClaim) ([]result, []state.Request, error) {
	if !checkpoint.ValidUID(string(claim.UID)) {
		return nil, nil, fmt.Errorf("the claim's UID %q cannot be part of a CDI ID", claim.UID)
	}
	results := ourResults(claim)
	if len(results) == 0 {
		return nil, nil, fmt.Errorf("the claim has no device of driver %s", api.DriverName)
	}
	configs, err := decodeConfigs(claim.Status.Allocation.Devices.Config)
	if err != nil {
		return nil, nil, err
	}

	var requests []state.Request
	for _, r := range results {
		if r.Pool != s.config.NodeName {
			return nil, nil, fmt.Errorf("%s was allocated from pool %q, and this is node %q", r.Device, r.Pool, s.config.NodeName)
		}
		request := state.Request{Device: r.Device, Admin: ptr.Deref(r.AdminAccess, false), Shared: r.ShareID != nil, Tolerates: tolerates(claim, r)}
		config, err := configFor(configs, r)
		request.TimeSlice = config.Interval().Level()
		switch {
		case err != nil:
		case request.Admin && config.Sharing != nil:
			err = errors.New("sharing: not allowed with admin access, which changes nothing")
		case slices.ContainsFunc(requests, func(other state.Request) bool {
			return other.Device == r.Device && !other.Admin && !request.Admin && other.TimeSlice != request.TimeSlice
		}):
			err = fmt.Errorf("another request has %s too, with another time slice", r.Device)
		}
		if err != nil {
			return nil, nil, fmt.Errorf("config of request %q: %w", r.Request, err)
		}
		requests = append(requests, request)
	}
	return results, requests, nil
}

func ourResults(claim *resourceapi.ResourceClaim) []result {
	if claim.Status.Allocation == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(claim.Status.Allocation.Devices.Results), func(r result) bool { return r.Driver != api.DriverName })
}

// requestConfig is a config, and the requests that it names.
type requestConfig struct {
	api.Config
	requests []string
}

// decodeConfigs returns this driver's configs, the weakest first.
func decodeConfigs(all []resourceapi.DeviceAllocationConfiguration) ([]requestConfig, error) {
	var configs []requestConfig
	for _, source := range []struct {
		source resourceapi.AllocationConfigSource
		name   string
	}{{resourceapi.AllocationConfigSourceClass, "DeviceClass"}, {resourceapi.AllocationConfigSourceClaim, "claim"}} {
		for _, c := range all {
			if c.Source != source.source || c.Opaque == nil || c.Opaque.Driver != api.DriverName {
				continue
			}
			config, err := api.DecodeConfig(c.Opaque.Parameters.Raw)
			if err != nil {
				return nil, fmt.Errorf("config in the %s: %w", source.name, err)
			}
			configs = append(configs, requestConfig{config, c.Requests})
		}
	}
	return configs, nil
}

// configFor returns the last config that applies to a result, or the zero Config.
func configFor(configs []requestConfig, r result) (api.Config, error) {
	kind := api.GPUConfig
	if api.GPUName(r.Device) != r.Device {
		kind = api.MIGDeviceConfig
	}
	var winner api.Config
	for _, c := range configs {
		named := slices.Contains(c.requests, r.Request) || slices.Contains(c.requests, resourceclaim.BaseRequestRef(r.Request))
		if named && c.Kind != kind {
			return api.Config{}, fmt.Errorf("kind: %s does not apply to %s; allowed: %s", c.Kind, r.Device, kind)
		}
		if named || len(c.requests) == 0 && c.Kind == kind {
			winner = c.Config
		}
	}
	return winner, nil
}

// tolerates returns the test for the fences that a result's request accepts.
func tolerates(claim *resourceapi.ResourceClaim, r result) func(state.Fence) bool {
	// The scheduler of 1.34 does not always copy them into the result.
	tolerations := slices.Clone(r.Tolerations)
	for _, request := range claim.Spec.Devices.Requests {
		if request.Name == r.Request && request.Exactly != nil {
			tolerations = append(tolerations, request.Exactly.Tolerations...)
		}
		for _, sub := range request.FirstAvailable {
			if resourceclaim.CreateSubRequestRef(request.Name, sub.Name) == r.Request {
				tolerations = append(tolerations, sub.Tolerations...)
			}
		}
	}
	return func(f state.Fence) bool {
		taint := resourceapi.DeviceTaint{Key: f.Key, Value: f.Value, Effect: resourceapi.DeviceTaintEffectNoSchedule}
		if f.Evicts {
			taint.Effect = resourceapi.DeviceTaintEffectNoExecute
		}
		return slices.ContainsFunc(tolerations, func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, taint) })
	}
}

// describe returns the record that a claim has once it is prepared.
func describe(claim *resourceapi.ResourceClaim, requests []state.Request, devices []state.Device, bootID string) checkpoint.Claim {
	c := checkpoint.Claim{UID: string(claim.UID), Namespace: claim.Namespace, Name: claim.Name, BootID: bootID}
	for i, r := range requests {
		c.Devices = append(c.Devices, checkpoint.ClaimDevice{
			Name: r.Device, UUID: devices[i].UUID, AdminAccess: r.Admin, Shared: r.Shared, TimeSlice: r.TimeSlice, Created: devices[i].Dynamic && !r.Admin,
		})
	}
	return c
}

func specDevices(devices []state.Device) []cdi.Device {
	converted := make([]cdi.Device, len(devices))
	for i, d := range devices {
		converted[i] = cdi.Device{Name: d.Name, GPU: d.GPU, Scope: d.Scope()}
	}
	return converted
}

// parentOf returns the GPU of a device, even of one that is no longer listed, or the zero GPU.
func parentOf(snapshot *state.Snapshot, device string) state.GPU {
	if i := slices.IndexFunc(snapshot.GPUs, func(g state.GPU) bool { return g.Name == api.GPUName(device) }); i >= 0 {
		return snapshot.GPUs[i]
	}
	return state.GPU{}
}
