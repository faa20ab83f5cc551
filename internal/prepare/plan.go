package prepare

import (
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

// plan returns the claim's results for this driver, if they can all be served as they ask.
func (s *Service) plan(claim *resourceapi.ResourceClaim) ([]result, error) {
	if !checkpoint.ValidUID(string(claim.UID)) {
		return nil, fmt.Errorf("the claim's UID %q cannot be part of a CDI ID", claim.UID)
	}
	results := ourResults(claim)
	if len(results) == 0 {
		return nil, fmt.Errorf("the claim has no device of driver %s", api.DriverName)
	}
	for i, r := range results {
		if r.Tolerations == nil {
			results[i].Tolerations = requestedTolerations(claim, r.Request)
		}
		if r.Pool != s.config.NodeName {
			return nil, fmt.Errorf("%s was allocated from pool %q, and this is node %q", r.Device, r.Pool, s.config.NodeName)
		}
		for _, config := range resourceclaim.ConfigForResult(claim.Status.Allocation.Devices.Config, r) {
			if config.Opaque == nil || config.Opaque.Driver != api.DriverName {
				continue
			}
			if err := api.CheckConfig(config.Opaque.Parameters.Raw); err != nil {
				return nil, fmt.Errorf("config of request %q: %w", r.Request, err)
			}
		}
	}
	return results, nil
}

// requestedTolerations returns those of a request or a subrequest. The scheduler of 1.34 honours
// them, but does not copy them into the allocation.
func requestedTolerations(claim *resourceapi.ResourceClaim, name string) []resourceapi.DeviceToleration {
	for _, request := range claim.Spec.Devices.Requests {
		if request.Name == name && request.Exactly != nil {
			return request.Exactly.Tolerations
		}
		for _, sub := range request.FirstAvailable {
			if request.Name+"/"+sub.Name == name {
				return sub.Tolerations
			}
		}
	}
	return nil
}

func ourResults(claim *resourceapi.ResourceClaim) []result {
	if claim.Status.Allocation == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(claim.Status.Allocation.Devices.Results), func(r result) bool { return r.Driver != api.DriverName })
}

func requests(results []result) []state.Request {
	requests := make([]state.Request, len(results))
	for i, r := range results {
		requests[i] = state.Request{Device: r.Device, Admin: ptr.Deref(r.AdminAccess, false), Tolerates: func(f state.Fence) bool {
			taint := resourceapi.DeviceTaint{Key: f.Key, Value: f.Value, Effect: resourceapi.DeviceTaintEffectNoSchedule}
			return slices.ContainsFunc(r.Tolerations, func(t resourceapi.DeviceToleration) bool { return resourceclaim.ToleratesTaint(t, taint) })
		}}
	}
	return requests
}

// describe returns the record of a claim.
func describe(claim *resourceapi.ResourceClaim, results []result, snapshot *state.Snapshot) checkpoint.Claim {
	c := checkpoint.Claim{UID: string(claim.UID), Namespace: claim.Namespace, Name: claim.Name, BootID: snapshot.BootID}
	for _, r := range results {
		device, _ := snapshot.Device(r.Device)
		c.Devices = append(c.Devices, checkpoint.ClaimDevice{Name: r.Device, UUID: device.UUID, AdminAccess: ptr.Deref(r.AdminAccess, false)})
	}
	return c
}

func specDevices(devices []state.Device) []cdi.Device {
	converted := make([]cdi.Device, len(devices))
	for i, d := range devices {
		converted[i] = cdi.Device{Name: d.Name, GPU: d.GPU, Instance: d.Instance}
	}
	return converted
}
