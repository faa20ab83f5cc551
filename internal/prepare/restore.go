package prepare

import (
	"context"
	"os"
	"slices"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/cdi"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/state"
)

// specStamp is what a spec was last checked against. While it holds, the spec needs no check.
type specStamp struct {
	generation int
	driver     gpu.Driver
	devices    []cdi.Device
	size       int64
	modified   time.Time
	failing    bool
}

// restoreSpecs keeps the spec of each claim present and current. The kubelet does not call
// Prepare when a container restarts, so nothing else would.
func (s *Service) restoreSpecs(ctx context.Context) {
	for {
		snapshot := s.state.Snapshot()
		var gpus []*gpu.GPU
		for _, g := range snapshot.GPUs {
			if g.Card != nil && !slices.ContainsFunc(g.Fences, func(f state.Fence) bool { return f.Fault.Unreachable() }) {
				gpus = append(gpus, g.Card)
			}
		}
		generation := s.specs.Refresh(snapshot.Driver, gpus)
		s.each(ctx, func(r *record) {
			if r.unsaved {
				r.unsaved = s.config.Dir.SaveClaim(r.Claim) != nil
			}
			s.restoreSpec(klog.FromContext(ctx), r, generation)
		})
		select {
		case <-ctx.Done():
			return
		case <-snapshot.Changed:
		case <-time.After(beat.Next(s.config.RestoreInterval)):
		}
	}
}

func (s *Service) restoreSpec(logger klog.Logger, r *record, generation int) {
	snapshot := s.state.Snapshot()
	want := specStamp{generation: generation, driver: snapshot.Driver}
	for _, name := range r.deviceNames() {
		device, _ := snapshot.Device(name)
		if r.Pending || parentOf(snapshot, name).Card == nil {
			return // Until the GPU is back, the spec that exists is the best there is.
		}
		if !device.Exists() {
			s.withdrawSpec(logger, r, name)
			return
		}
		want.devices = append(want.devices, specDevices([]state.Device{device})...)
	}
	if s.stampFile(r.UID, &want); want.devices == nil || want.equal(r.spec) {
		return
	}
	if r.Adopted && r.spec.devices == nil && len(s.specs.DeviceNames(r.UID)) > 0 {
		r.spec = want // NVIDIA's spec is sound, and its containers were started with it.
		return
	}

	spec, err := s.specs.Render(r.UID, want.driver, want.devices)
	var changed bool
	if err == nil {
		changed, err = s.specs.Write(r.UID, spec)
	}
	logger = logger.WithValues("claim", klog.KRef(r.Namespace, r.Name), "uid", r.UID)
	if err != nil && !r.spec.failing {
		// Running containers do not need the spec, and the next round tries again.
		logger.Error(err, "Cannot restore a CDI spec; the claim's containers may not be able to restart")
	} else if err == nil && changed {
		logger.Info("CDI spec restored")
	}
	s.stampFile(r.UID, &want)
	want.failing = err != nil
	r.spec = want
}

// withdrawSpec removes a spec whose device is gone from its GPU. The driver gives the IDs of a MIG
// device to the next one, which a container that restarted with this spec could then open.
func (s *Service) withdrawSpec(logger klog.Logger, r *record, device string) {
	if _, err := os.Stat(s.specs.Path(r.UID)); err == nil {
		// If it cannot be removed, the next round tries again.
		logger.Error(s.specs.Remove(r.UID), "A prepared device no longer exists, so the claim's containers cannot restart",
			"claim", klog.KRef(r.Namespace, r.Name), "uid", r.UID, "device", device, "remedy", "delete the claim's pods")
	}
}

func (s *Service) stampFile(uid string, stamp *specStamp) {
	if info, err := os.Stat(s.specs.Path(uid)); err == nil {
		stamp.size, stamp.modified = info.Size(), info.ModTime()
	}
}

func (a specStamp) equal(b specStamp) bool {
	return a.generation == b.generation && a.driver == b.driver && slices.Equal(a.devices, b.devices) &&
		a.size == b.size && a.modified.Equal(b.modified) && a.failing == b.failing
}
