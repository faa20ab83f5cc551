package publish

import (
	"context"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/pkg/api"
)

// recheckTaints is how long an answer about taints is trusted while a device is fenced.
const recheckTaints = 10 * time.Minute

// fencing is what we know about whether the API server keeps device taints. With the feature off,
// as by default before 1.36, it drops them and reports success.
type fencing struct {
	taints bool
	// known is set once the server has answered, and checked is when it last did.
	known   bool
	checked time.Time
}

func (f *fencing) inDoubt(snapshot *state.Snapshot) bool {
	return f.known && time.Since(f.checked) > recheckTaints && slices.ContainsFunc(snapshot.Devices, state.Device.Fenced)
}

// learn records an answer, and reports whether it is news.
func (f *fencing) learn(ctx context.Context, taints bool) bool {
	news := !f.known || f.taints != taints
	*f = fencing{taints: taints, known: true, checked: time.Now()}
	if news && taints {
		klog.FromContext(ctx).Info("The API server keeps device taints, so fenced devices are tainted")
	} else if news {
		klog.FromContext(ctx).Info("The API server drops device taints, so fenced devices are withheld")
	}
	return news
}

// checkTaints asks the server, in a dry run, whether it keeps taints. It reports whether the answer is news.
func (p *Publisher) checkTaints(ctx context.Context) bool {
	if mode := p.config.FenceMode; mode == Withhold || mode == Taint && !p.fencing.known {
		return false
	}
	trial := &Render(&state.Snapshot{}, p.config.NodeName, true)[0]
	trial.Spec.Devices = []resourceapi.Device{{
		Name:   "trial",
		Taints: []resourceapi.DeviceTaint{{Key: api.TaintUnhealthy, Effect: resourceapi.DeviceTaintEffectNoSchedule}},
	}}
	got, err := request(ctx, "try a tainted ResourceSlice", func(ctx context.Context) (*slice, error) {
		return p.config.Slices.Create(ctx, trial, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	})
	if err != nil {
		// Withholding is right on any cluster, and the next sync asks again.
		klog.FromContext(ctx).V(1).Info("Cannot tell whether the API server keeps device taints", "err", err)
		return false
	}
	return p.fencing.learn(ctx, hasTaint(got))
}
