package hardware

import (
	"encoding/binary"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuward/gpuward/internal/gpu"
)

// Probe reads the state of the described GPU at index. It first registers the GPU for events, if
// need be, so that no fault can fall between the two.
func (s *Session) Probe(index int) (gpu.Probe, error) {
	q, id := s.described(index)
	if q.err != nil {
		return gpu.Probe{}, q.err
	}
	var probe gpu.Probe
	if s.events != nil {
		probe.Unwatched = s.events.watch(q, id.handle)
	}
	q.unsure = 0
	if s.depth > gpu.Inventory {
		probe.Reading = read(q, id.handle)
	}
	probe.Usage = usage(q, id)
	if q.err == nil && q.unsure > 0 && s.depth > gpu.Inventory && !probe.Usage.Known && probe.Reading == (gpu.Reading{}) {
		// NVML can give the UUID from memory, so that answer alone is no evidence.
		return probe, q.lastFailure
	}
	probe.Outdated = id.incomplete || layoutChanged(q, id)
	return probe, q.err
}

func read(q *query, device nvml.Device) gpu.Reading {
	var r gpu.Reading
	r.Action, r.HasAction = try(q, "nvmlDeviceGetFieldValues", func() (gpu.Action, nvml.Return) { return recoveryAction(device) })

	_ = q.call("nvmlDeviceGetRemappedRows", func() nvml.Return { // A failure leaves both flags unread.
		_, _, pending, failed, ret := device.GetRemappedRows()
		if ret == nvml.SUCCESS {
			r.RemapPending, r.RemapFailed = gpu.FlagOf(pending), gpu.FlagOf(failed)
		}
		return ret
	})
	if pending, ok := try(q, "nvmlDeviceGetRetiredPagesPendingStatus", device.GetRetiredPagesPendingStatus); ok {
		r.PagesPending = gpu.FlagOf(pending == nvml.FEATURE_ENABLED)
	}
	if sram, ok := try(q, "nvmlDeviceGetSramEccErrorStatus", device.GetSramEccErrorStatus); ok {
		r.SRAMExceeded = gpu.FlagOf(sram.BThresholdExceeded != 0)
	}
	r.FabricPending, r.FabricFailed = fabric(q, device)

	reasons, ok := try(q, "nvmlDeviceGetCurrentClocksEventReasons", device.GetCurrentClocksEventReasons)
	if !ok {
		reasons, ok = try(q, "nvmlDeviceGetCurrentClocksThrottleReasons", device.GetCurrentClocksThrottleReasons)
	}
	if ok {
		const byHardware = nvml.ClocksThrottleReasonHwSlowdown | nvml.ClocksThrottleReasonHwThermalSlowdown |
			nvml.ClocksThrottleReasonHwPowerBrakeSlowdown
		r.Slowdown = gpu.FlagOf(reasons&byHardware != 0)
	}
	return r
}

func recoveryAction(device nvml.Device) (gpu.Action, nvml.Return) {
	// The field has its own return code. Preset, it also exposes a library that writes nothing,
	// whose zero would read as "no action".
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION, NvmlReturn: uint32(nvml.ERROR_NOT_SUPPORTED)}}
	if ret := device.GetFieldValues(fields); ret != nvml.SUCCESS {
		return 0, ret
	}
	return gpu.Action(binary.NativeEndian.Uint32(fields[0].Value[:])), nvml.Return(fields[0].NvmlReturn)
}

func fabric(q *query, device nvml.Device) (pending, failed gpu.Flag) {
	info, ok := try(q, "nvmlDeviceGetGpuFabricInfoV", device.GetGpuFabricInfoV().V2)
	if !ok {
		ret := q.call("nvmlDeviceGetGpuFabricInfo", func() nvml.Return {
			old, ret := device.GetGpuFabricInfo()
			info.State, info.Status = old.State, old.Status
			return ret
		})
		if ret != nvml.SUCCESS {
			return gpu.Unread, gpu.Unread
		}
	}
	return gpu.FlagOf(info.State == nvml.GPU_FABRIC_STATE_NOT_STARTED || info.State == nvml.GPU_FABRIC_STATE_IN_PROGRESS),
		gpu.FlagOf(info.State == nvml.GPU_FABRIC_STATE_COMPLETED && nvml.Return(info.Status) != nvml.SUCCESS)
}

func usage(q *query, id *identity) gpu.Usage {
	u := gpu.Usage{Known: true}
	for i, list := range []struct {
		symbol string
		get    func() ([]nvml.ProcessInfo, nvml.Return)
	}{
		{"nvmlDeviceGetComputeRunningProcesses", id.handle.GetComputeRunningProcesses},
		{"nvmlDeviceGetGraphicsRunningProcesses", id.handle.GetGraphicsRunningProcesses},
		{"nvmlDeviceGetMPSComputeRunningProcesses", id.handle.GetMPSComputeRunningProcesses},
	} {
		ret := q.call(list.symbol, func() nvml.Return {
			processes, ret := list.get()
			for _, p := range processes {
				u.Busy = append(u.Busy, id.scopeOf(p.GpuInstanceId, p.ComputeInstanceId))
			}
			return ret
		})
		// A GPU may do without graphics or MPS, but every GPU computes.
		lacks := i > 0 && (ret == nvml.ERROR_NOT_SUPPORTED || ret == nvml.ERROR_FUNCTION_NOT_FOUND)
		u.Known = u.Known && (ret == nvml.SUCCESS || lacks)
	}
	return u
}
