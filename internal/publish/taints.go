package publish

import (
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuward/gpuward/internal/state"
)

// maxTaints is all that 1.34 allows on a device.
const maxTaints = 4

// renderTaints returns one taint for each key, as far as there is room: first those that evict,
// then the most telling. Prepare obeys every fence, whether or not it has a taint.
func renderTaints(fences []state.Fence) []resourceapi.DeviceTaint {
	var taints []resourceapi.DeviceTaint
	for _, evicts := range []bool{true, false} {
		for _, f := range fences {
			taken := slices.ContainsFunc(taints, func(t resourceapi.DeviceTaint) bool { return t.Key == f.Key })
			if f.Evicts != evicts || taken || len(taints) == maxTaints {
				continue
			}
			// The server stores whole seconds, and would set a new time if it were given none.
			added := metav1.NewTime(f.Fault.Since.Truncate(time.Second))
			taint := resourceapi.DeviceTaint{Key: f.Key, Value: f.Value, Effect: resourceapi.DeviceTaintEffectNoSchedule, TimeAdded: &added}
			if f.Evicts {
				taint.Effect = resourceapi.DeviceTaintEffectNoExecute
			}
			taints = append(taints, taint)
		}
	}
	return taints
}
