package harness

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
	watchtools "k8s.io/client-go/tools/watch"

	"github.com/gpuward/gpuward/pkg/api"
)

// Pool is a node's ResourceSlices at one moment. As for the scheduler, only the devices in the
// newest generation count.
type Pool []resourceapi.ResourceSlice

func (p Pool) newest() Pool {
	var generation int64
	for _, slice := range p {
		generation = max(generation, slice.Spec.Pool.Generation)
	}
	return slices.DeleteFunc(slices.Clone(p), func(s resourceapi.ResourceSlice) bool { return s.Spec.Pool.Generation < generation })
}

// Complete reports whether the newest generation has all its slices. An empty pool is not complete.
func (p Pool) Complete() bool {
	newest := p.newest()
	return len(newest) > 0 && int64(len(newest)) == newest[0].Spec.Pool.ResourceSliceCount
}

// Devices returns the published devices, tainted or not, by name.
func (p Pool) Devices() map[string]resourceapi.Device {
	devices := map[string]resourceapi.Device{}
	for _, slice := range p.newest() {
		for _, device := range slice.Spec.Devices {
			devices[device.Name] = device
		}
	}
	return devices
}

// Offered returns the sorted names of the devices that are published with no taint that keeps claims away.
func (p Pool) Offered() []string {
	devices := p.Devices()
	maps.DeleteFunc(devices, func(_ string, d resourceapi.Device) bool {
		return slices.ContainsFunc(d.Taints, func(t resourceapi.DeviceTaint) bool { return t.Effect != resourceapi.DeviceTaintEffectNone })
	})
	return slices.Sorted(maps.Keys(devices))
}

// Offers reports whether the device is among [Pool.Offered].
func (p Pool) Offers(device string) bool { return slices.Contains(p.Offered(), device) }

// Fences reports whether the device is tainted or left out. A pool that is not complete fences nothing,
// so that a plugin that has published nothing does not pass for one that has fenced.
func (p Pool) Fences(device string) bool { return p.Complete() && !p.Offers(device) }

// Health returns the device's health attribute, or "" if it is not published.
func (p Pool) Health(device string) string {
	if value := p.Devices()[device].Attributes[api.AttributeHealth].StringValue; value != nil {
		return *value
	}
	return ""
}

// Taints returns the device's taints, each as "key" or "key=value".
func (p Pool) Taints(device string) []string {
	var taints []string
	for _, taint := range p.Devices()[device].Taints {
		taints = append(taints, strings.TrimSuffix(taint.Key+"="+taint.Value, "="))
	}
	return taints
}

// String gives one line for each device.
func (p Pool) String() string {
	lines := []string{fmt.Sprintf("%d slices", len(p))}
	for _, name := range slices.Sorted(maps.Keys(p.Devices())) {
		lines = append(lines, fmt.Sprintf("%s %s %v", name, p.Health(name), p.Taints(name)))
	}
	return strings.Join(lines, "\n")
}

// Pool reads the node's slices from the API server.
func (n *Node) Pool() Pool {
	n.t.Helper()
	list, err := n.listSlices()
	must(n.t, err)
	return list.Items
}

// DeleteSlices deletes the node's slices, as a kubelet does when it starts.
func (n *Node) DeleteSlices() {
	n.t.Helper()
	must(n.t, n.Client.ResourceV1().ResourceSlices().DeleteCollection(context.Background(), metav1.DeleteOptions{}, n.ownSlices()))
}

// WaitOffered waits until all the devices are offered, and returns how long that took.
func (n *Node) WaitOffered(devices ...string) time.Duration {
	n.t.Helper()
	return n.waitAll("offered", devices, Pool.Offers)
}

// WaitFenced waits until all the devices are tainted or left out, and returns how long that took.
func (n *Node) WaitFenced(devices ...string) time.Duration {
	n.t.Helper()
	return n.waitAll("fenced", devices, Pool.Fences)
}

// WaitHealth waits until all the devices have that health attribute, and returns how long that took.
func (n *Node) WaitHealth(health string, devices ...string) time.Duration {
	n.t.Helper()
	return n.waitAll(health, devices, func(p Pool, device string) bool { return p.Health(device) == health })
}

func (n *Node) waitAll(state string, devices []string, holds func(Pool, string) bool) time.Duration {
	n.t.Helper()
	if len(devices) == 0 {
		n.t.Fatalf("waiting for no device to be %s would check nothing", state)
	}
	return Eventually(n.t, fmt.Sprintf("%v are %s", devices, state), func() bool {
		pool := n.Pool()
		return !slices.ContainsFunc(devices, func(device string) bool { return !holds(pool, device) })
	})
}

func (n *Node) ownSlices() metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: resourceapi.ResourceSliceSelectorNodeName + "=" + n.Name}
}

func (n *Node) listSlices() (*resourceapi.ResourceSliceList, error) {
	return n.Client.ResourceV1().ResourceSlices().List(context.Background(), n.ownSlices())
}

// Recorder sees every version of a node's slices, however briefly it was stored.
type Recorder struct {
	node *Node

	// mu guards the rest, which the watch appends to while the test reads.
	mu       sync.Mutex
	versions []Pool
	err      error
}

// Record starts recording, with the slices as they are now. If the API server cannot replay what
// happened, as after [Cluster.Restart], reading the record fails the test.
func (n *Node) Record() *Recorder {
	n.t.Helper()
	list, err := n.listSlices()
	must(n.t, err)
	watcher, err := watchtools.NewRetryWatcherWithContext(n.t.Context(), list.ResourceVersion, &cache.ListWatch{
		WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
			options.FieldSelector = n.ownSlices().FieldSelector
			return n.Client.ResourceV1().ResourceSlices().Watch(ctx, options)
		},
	})
	must(n.t, err)
	r := &Recorder{node: n, versions: []Pool{list.Items}}
	go func() {
		for event := range watcher.ResultChan() {
			r.add(event)
		}
	}()
	return r
}

func (r *Recorder) add(event watch.Event) {
	r.mu.Lock()
	defer r.mu.Unlock()
	changed, ok := event.Object.(*resourceapi.ResourceSlice)
	if !ok {
		r.err = fmt.Errorf("the record of slices has a gap: %w", apierrors.FromObject(event.Object))
		return
	}
	pool := slices.Clone(r.versions[len(r.versions)-1])
	pool = slices.DeleteFunc(pool, func(s resourceapi.ResourceSlice) bool { return s.Name == changed.Name })
	if event.Type != watch.Deleted {
		pool = append(pool, *changed)
	}
	slices.SortFunc(pool, func(a, b resourceapi.ResourceSlice) int { return cmp.Compare(a.Name, b.Name) })
	r.versions = append(r.versions, pool)
}

// Versions returns every version up to now, oldest first.
func (r *Recorder) Versions() []Pool {
	t := r.node.t
	t.Helper()
	var versions []Pool
	Eventually(t, "the record of slices has caught up", func() bool {
		now := r.node.Pool()
		r.mu.Lock()
		defer r.mu.Unlock()
		must(t, r.err)
		versions = slices.Clone(r.versions)
		return slices.EqualFunc(now, versions[len(versions)-1], func(a, b resourceapi.ResourceSlice) bool {
			return a.ResourceVersion == b.ResourceVersion
		})
	})
	return versions
}

// NeverOffered fails the test if any version so far offered one of the devices.
func (r *Recorder) NeverOffered(devices ...string) {
	r.node.t.Helper()
	r.never("offered", devices, Pool.Offers)
}

// NeverFenced fails the test if any version so far fenced one of the devices.
func (r *Recorder) NeverFenced(devices ...string) {
	r.node.t.Helper()
	r.never("fenced", devices, Pool.Fences)
}

func (r *Recorder) never(state string, devices []string, holds func(Pool, string) bool) {
	t := r.node.t
	t.Helper()
	if len(devices) == 0 {
		t.Fatalf("asking whether no device was %s would check nothing", state)
	}
	for i, pool := range r.Versions() {
		for _, device := range devices {
			if holds(pool, device) {
				t.Fatalf("%s was %s in version %d of the slices: %v", device, state, i, pool)
			}
		}
	}
}
