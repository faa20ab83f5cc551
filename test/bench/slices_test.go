package bench

import (
	"slices"
	"testing"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/gpuward/gpuward/test/harness"
)

// sliceWatch sees a node's slices as soon as a scheduler would.
type sliceWatch struct {
	watch.Interface
	b    *testing.B
	pool harness.Pool
}

func watchSlices(b *testing.B, node *harness.Node) *sliceWatch {
	w, err := node.Client.ResourceV1().ResourceSlices().Watch(b.Context(), metav1.ListOptions{
		FieldSelector: resourceapi.ResourceSliceSelectorNodeName + "=" + node.Name,
	})
	must(b, err)
	return &sliceWatch{Interface: w, b: b}
}

// await returns with the event that makes the condition hold.
func (w *sliceWatch) await(description string, condition func(harness.Pool) bool) {
	w.b.Helper()
	for timeout := time.After(harness.Patience); !condition(w.pool); {
		select {
		case <-timeout:
			w.b.Fatalf("gave up after %v of waiting until %s", harness.Patience, description)
		case event := <-w.ResultChan():
			slice, ok := event.Object.(*resourceapi.ResourceSlice)
			if !ok {
				w.b.Fatalf("the watch of slices has ended: %v", event.Object)
			}
			w.pool = slices.DeleteFunc(w.pool, func(s resourceapi.ResourceSlice) bool { return s.Name == slice.Name })
			if event.Type != watch.Deleted {
				w.pool = append(w.pool, *slice)
			}
		}
	}
}
