package sim

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
)

// A GPU has eight slices of memory, which placements count, but only seven of compute.
const (
	memorySlices  = 8
	computeSlices = 7
)

type migProfile struct {
	nvml.GpuInstanceProfileInfo
	name   string
	kind   uint32 // Its nvml.GPU_INSTANCE_PROFILE_* constant, which is not its ID.
	size   uint32
	starts []uint32
}

// migProfiles returns the profiles of an A100 or H100, which differ in their memory and multiprocessors.
func migProfiles(sliceGB uint32, memoryMiB [4]uint64, multiprocessors [7]uint32) []migProfile {
	rows := []struct {
		kind, id, slices, size, count, decoders uint32
		starts                                  []uint32
		suffix                                  string
	}{
		{nvml.GPU_INSTANCE_PROFILE_1_SLICE, 19, 1, 1, 7, 0, []uint32{0, 1, 2, 3, 4, 5, 6}, ""},
		{nvml.GPU_INSTANCE_PROFILE_1_SLICE_REV1, 20, 1, 1, 1, 1, []uint32{0, 1, 2, 3, 4, 5, 6}, "+me"},
		{nvml.GPU_INSTANCE_PROFILE_1_SLICE_REV2, 15, 1, 2, 4, 1, []uint32{0, 2, 4, 6}, ""},
		{nvml.GPU_INSTANCE_PROFILE_2_SLICE, 14, 2, 2, 3, 1, []uint32{0, 2, 4}, ""},
		{nvml.GPU_INSTANCE_PROFILE_3_SLICE, 9, 3, 4, 2, 2, []uint32{0, 4}, ""},
		{nvml.GPU_INSTANCE_PROFILE_4_SLICE, 5, 4, 4, 1, 2, []uint32{0}, ""},
		{nvml.GPU_INSTANCE_PROFILE_7_SLICE, 0, 7, 8, 1, 5, []uint32{0}, ""},
	}
	var profiles []migProfile
	for i, r := range rows {
		media := flag(r.suffix != "" || r.size == memorySlices)
		profiles = append(profiles, migProfile{
			name: fmt.Sprintf("%dg.%dgb%s", r.slices, r.size*sliceGB, r.suffix),
			kind: r.kind, size: r.size, starts: r.starts,
			GpuInstanceProfileInfo: nvml.GpuInstanceProfileInfo{
				Id: r.id, SliceCount: r.slices, InstanceCount: r.count, MultiprocessorCount: multiprocessors[i],
				CopyEngineCount: r.slices, DecoderCount: r.decoders, JpegCount: media, OfaCount: media,
				MemorySizeMB: memoryMiB[slices.Index([]uint32{1, 2, 4, 8}, r.size)],
			},
		})
	}
	return profiles
}

func (m model) migProfile(matches func(migProfile) bool) *migProfile {
	if i := slices.IndexFunc(m.mig, matches); i >= 0 {
		return &m.mig[i]
	}
	return nil
}

// computeWidths returns the slices of each compute instance profile. Its index is both its constant and its ID.
func computeWidths() []uint32 { return []uint32{1, 2, 3, 4, 7} }

// computeProfile returns false for a profile that does not exist or does not fit.
func (p *migProfile) computeProfile(id uint32) (nvml.ComputeInstanceProfileInfo, bool) {
	widths := computeWidths()
	if int(id) >= len(widths) || widths[id] > p.SliceCount {
		return nvml.ComputeInstanceProfileInfo{}, false
	}
	return nvml.ComputeInstanceProfileInfo{
		Id: id, SliceCount: widths[id], InstanceCount: p.SliceCount / widths[id],
		MultiprocessorCount:   p.MultiprocessorCount * widths[id] / p.SliceCount,
		SharedCopyEngineCount: p.CopyEngineCount, SharedDecoderCount: p.DecoderCount,
		SharedJpegCount: p.JpegCount, SharedOfaCount: p.OfaCount,
	}, true
}

type gpuInstance struct {
	handle    handle
	id, start uint32
	profile   *migProfile
	computes  []*computeInstance
}

type computeInstance struct {
	handle, device handle // As a compute instance, and as a MIG device.
	id, start      uint32
	profile        nvml.ComputeInstanceProfileInfo
}

func (g *card) instance(id uint32) *gpuInstance {
	return first(g.instances, func(gi *gpuInstance) bool { return gi.id == id })
}

func (gi *gpuInstance) compute(id uint32) *computeInstance {
	return first(gi.computes, func(ci *computeInstance) bool { return ci.id == id })
}

// migDevices returns the GPU's MIG devices by index.
func (g *card) migDevices() (devices []object) {
	for _, gi := range g.instances {
		for _, ci := range gi.computes {
			devices = append(devices, object{migHandle, g, gi, ci})
		}
	}
	return devices
}

// uuid is that of a GPU or a MIG device. A MIG device made again in the same place has the same one.
func (o object) uuid() string {
	if o.ci == nil {
		return o.gpu.UUID
	}
	return "MIG-" + hashedUUID(fmt.Sprint(o.gpu.UUID, o.gi.start, o.gi.profile.Id, o.ci.start, o.ci.profile.Id))
}

func (o object) migName() string {
	if o.ci.profile.SliceCount == o.gi.profile.SliceCount {
		return o.gi.profile.name
	}
	return fmt.Sprintf("%dc.%s", o.ci.profile.SliceCount, o.gi.profile.name)
}

func (o object) hosts(p Process) bool { return p.GI == int(o.gi.id) && p.CI == int(o.ci.id) }

func overlap(startA, sizeA, startB, sizeB uint32) bool {
	return startA < startB+sizeB && startB < startA+sizeA
}

// createGPUInstance numbers the instance as the driver does (by size: 0, from 1, from 3, from 7) unless id is given.
func (m *Machine) createGPUInstance(g *card, p *migProfile, start uint32, id *int) (*gpuInstance, nvml.Return) {
	if !g.MIGMode {
		return nil, nvml.ERROR_NOT_SUPPORTED
	}
	if !slices.Contains(p.starts, start) {
		return nil, nvml.ERROR_INVALID_ARGUMENT
	}
	used, alike := p.SliceCount, uint32(1)
	for _, other := range g.instances {
		used += other.profile.SliceCount
		alike += flag(other.profile == p)
		if overlap(start, p.size, other.start, other.profile.size) || used > computeSlices || alike > p.InstanceCount {
			return nil, nvml.ERROR_INSUFFICIENT_RESOURCES
		}
	}
	gi := &gpuInstance{id: memorySlices/p.size - 1, start: start, profile: p}
	for g.instance(gi.id) != nil {
		gi.id++
	}
	if id != nil {
		gi.id = uint32(*id)
	}
	if gi.id >= gpuInstanceIDs || g.instance(gi.id) != nil {
		return nil, nvml.ERROR_INVALID_ARGUMENT
	}
	gi.handle = m.newHandle(object{kind: gpuInstanceHandle, gpu: g, gi: gi})
	g.instances = append(g.instances, gi)
	slices.SortFunc(g.instances, func(a, b *gpuInstance) int { return cmp.Compare(a.id, b.id) })
	return gi, nvml.SUCCESS
}

func (m *Machine) createComputeInstance(g *card, gi *gpuInstance, profile uint32) (*computeInstance, nvml.Return) {
	p, ok := gi.profile.computeProfile(profile)
	if !ok {
		return nil, nvml.ERROR_NOT_SUPPORTED
	}
	ci := &computeInstance{profile: p}
	for slices.ContainsFunc(gi.computes, func(other *computeInstance) bool {
		return overlap(ci.start, p.SliceCount, other.start, other.profile.SliceCount)
	}) {
		ci.start++
	}
	if ci.start+p.SliceCount > gi.profile.SliceCount {
		return nil, nvml.ERROR_INSUFFICIENT_RESOURCES
	}
	for gi.compute(ci.id) != nil {
		ci.id++
	}
	ci.handle = m.newHandle(object{computeInstanceHandle, g, gi, ci})
	ci.device = m.newHandle(object{migHandle, g, gi, ci})
	gi.computes = append(gi.computes, ci)
	return ci, nvml.SUCCESS
}

func (m *Machine) destroyComputeInstance(gi *gpuInstance, ci *computeInstance) {
	delete(m.objects, ci.handle)
	delete(m.objects, ci.device)
	gi.computes = slices.DeleteFunc(gi.computes, func(other *computeInstance) bool { return other == ci })
}

func (m *Machine) destroyGPUInstance(g *card, gi *gpuInstance) {
	for len(gi.computes) > 0 {
		m.destroyComputeInstance(gi, gi.computes[0])
	}
	delete(m.objects, gi.handle)
	g.instances = slices.DeleteFunc(g.instances, func(other *gpuInstance) bool { return other == gi })
}

func (m *Machine) destroyInstances(g *card) {
	for len(g.instances) > 0 {
		m.destroyGPUInstance(g, g.instances[0])
	}
}

func (m *Machine) announceMIGChange(g *card) {
	m.post(g, eventData{g.handle, nvml.EventMigConfigChange, 0, noInstance, noInstance})
	m.wake()
}
