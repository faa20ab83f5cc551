package publish

import (
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuward/gpuward/internal/state"
)

// renderTaints returns one taint for each key. There are four keys, which is all that 1.34 allows.
func renderTaints(fences []state.Fence) []resourceapi.DeviceTaint {
	var taints []resourceapi.DeviceTaint
	for _, f := range fences {
		if !slices.ContainsFunc(taints, func(t resourceapi.DeviceTaint) bool { return t.Key == f.Key }) {
			// The server stores whole seconds, and would set a new time if it were given none.
			added := metav1.NewTime(f.Fault.Since.Truncate(time.Second))
			taints = append(taints, resourceapi.DeviceTaint{Key: f.Key, Value: f.Value, Effect: resourceapi.DeviceTaintEffectNoSchedule, TimeAdded: &added})
		}
	}
	return taints
}
