package harness

import (
	"context"
	"errors"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/sim"
)

// These tests stand in for the plugin. They show that the faults happen and that the checks can fail,
// without which a test of the plugin would pass for no reason.

var suite Suite

func TestMain(m *testing.M) { suite.Run(m) }

func newNode(t *testing.T) *Node {
	t.Parallel()
	return suite.NewNode(t, sim.Config{})
}

// throughProxy returns the client that the node's plugin would have.
func throughProxy(n *Node) resourceclient.ResourceV1Interface {
	config, err := clientcmd.BuildConfigFromFlags("", n.Env["KUBECONFIG"])
	must(n.t, err)
	return kubernetes.NewForConfigOrDie(config).ResourceV1()
}

func oneGPU(n *Node, tainted bool) *resourceapi.ResourceSlice {
	device := resourceapi.Device{
		Name:       "gpu-0",
		Attributes: map[resourceapi.QualifiedName]resourceapi.DeviceAttribute{api.AttributeType: {StringValue: new(api.TypeGPU)}},
	}
	if tainted {
		device.Taints = []resourceapi.DeviceTaint{{Key: api.TaintXID, Value: "79", Effect: resourceapi.DeviceTaintEffectNoSchedule}}
	}
	return &resourceapi.ResourceSlice{
		ObjectMeta: metav1.ObjectMeta{Name: n.Name},
		Spec: resourceapi.ResourceSliceSpec{
			Driver: api.DriverName, NodeName: &n.Name, Devices: []resourceapi.Device{device},
			Pool: resourceapi.ResourcePool{Name: n.Name, ResourceSliceCount: 1},
		},
	}
}

func publish(n *Node, tainted bool) {
	n.DeleteSlices()
	_, err := n.Client.ResourceV1().ResourceSlices().Create(n.t.Context(), oneGPU(n, tainted), metav1.CreateOptions{})
	must(n.t, err)
}

func TestProxyFailsOnlyMatchingRequestsAndCountsDryRunsApart(t *testing.T) {
	n := newNode(t)
	client := throughProxy(n).ResourceSlices()

	n.Proxy.Fail(Writes, http.StatusConflict)
	_, err := client.Create(t.Context(), oneGPU(n, false), metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
	must(t, err)
	if _, err := client.Create(t.Context(), oneGPU(n, false), metav1.CreateOptions{}); !apierrors.IsConflict(err) {
		t.Fatalf("a write returned %v, want a conflict", err)
	}
	n.Proxy.Heal()
	_, err = client.Create(t.Context(), oneGPU(n, false), metav1.CreateOptions{})
	must(t, err)

	if writes, dryRuns := n.Proxy.Count(Writes), n.Proxy.Count(DryRuns); writes != 2 || dryRuns != 1 {
		t.Errorf("counted %d writes and %d dry runs, want 2 and 1", writes, dryRuns)
	}
}

func TestProxyStallsGoesDownAndHeals(t *testing.T) {
	n := newNode(t)
	claim, client := n.Claim("gpu-0"), throughProxy(n).ResourceClaims(n.Namespace)
	get := func(limit time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		defer cancel()
		_, err := client.Get(ctx, claim.Name, metav1.GetOptions{})
		return err
	}

	n.Proxy.Stall(ClaimGets)
	if err := get(time.Second); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a stalled read returned %v", err)
	}
	_, err := client.List(t.Context(), metav1.ListOptions{})
	must(t, err)

	n.Proxy.Down()
	if err := get(Patience); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("with the proxy down, a read returned %v", err)
	}
	n.Proxy.Heal()
	must(t, get(Patience))
}

func TestProxySilencesAndCutsWatches(t *testing.T) {
	n := newNode(t)
	n.Proxy.SilenceWatches()
	watcher, err := throughProxy(n).ResourceSlices().Watch(t.Context(), n.ownSlices())
	must(t, err)
	defer watcher.Stop()
	next := func(limit time.Duration) watch.EventType {
		select {
		case event, open := <-watcher.ResultChan():
			if !open {
				return "closed"
			}
			return event.Type
		case <-time.After(limit):
			return "nothing"
		}
	}

	publish(n, false)
	got := []watch.EventType{next(time.Second)}
	n.Proxy.Heal()
	got = append(got, next(Patience))
	n.Proxy.CutWatches()
	got = append(got, next(Patience))

	if want := []watch.EventType{"nothing", watch.Added, "closed"}; !slices.Equal(got, want) {
		t.Errorf("silenced, healed and cut, the watch gave %v, want %v", got, want)
	}
}

// failureSpy turns a fatal failure into the end of the goroutine.
type failureSpy struct{ testing.TB }

func (failureSpy) Fatalf(string, ...any) { runtime.Goexit() }

func fails(n *Node, check func()) bool {
	t, failed := n.t, true
	n.t = failureSpy{t}
	var wg sync.WaitGroup
	wg.Go(func() { check(); failed = false })
	wg.Wait()
	n.t = t
	return failed
}

func TestRecorderSeesAPassingTaint(t *testing.T) {
	n := newNode(t)
	record := n.Record()
	record.NeverOffered("gpu-0")
	publish(n, false)
	record.NeverFenced("gpu-0")

	publish(n, true)
	publish(n, false)
	if !fails(n, func() { record.NeverFenced("gpu-0") }) {
		t.Error("NeverFenced missed the taint")
	}
	n.DeleteSlices()
	if !fails(n, func() { record.NeverOffered("gpu-0") }) {
		t.Error("NeverOffered missed the offer")
	}
}

func TestSchedulerHonoursTaintsAndClaimOptions(t *testing.T) {
	n := newNode(t)
	publish(n, true)
	plain := n.Submit(ClaimOptions{})
	n.WaitUnschedulable(plain)
	n.DeleteClaim(plain)

	options := ClaimOptions{
		Tolerations: []resourceapi.DeviceToleration{{Operator: resourceapi.DeviceTolerationOpExists}},
		AdminAccess: true,
		Config:      `{"kind":"GpuConfig"}`,
	}
	scheduled, direct := n.Schedule(options), n.ClaimWith(options, "gpu-0")
	var ignored cmp.Options
	if n.cluster.Version == "1.34" { // Whether its scheduler copies them depends on the patch release.
		ignored = append(ignored, cmpopts.IgnoreFields(resourceapi.DeviceRequestAllocationResult{}, "Tolerations"))
	}
	if diff := cmp.Diff(scheduled.Status.Allocation.Devices, direct.Status.Allocation.Devices, ignored); diff != "" {
		t.Errorf("a direct allocation differs from the scheduler's (-scheduler +direct):\n%s", diff)
	}
	n.DeleteClaim(scheduled)
}

func TestClusterDropsTaintsUntilRestartedToKeepThem(t *testing.T) {
	t.Parallel()
	cluster := suite.NewCluster(t, Features{DropTaints: true})
	n := cluster.NewNode(t, sim.Config{})
	publish(n, true)
	if taints := n.Pool().Taints("gpu-0"); taints != nil {
		t.Fatalf("the server kept %v", taints)
	}

	cluster.Restart(t, Features{})
	publish(n, true)
	n.WaitFenced("gpu-0")
	n.WaitUnschedulable(n.Submit(ClaimOptions{}))
}
