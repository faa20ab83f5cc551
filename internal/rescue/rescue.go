// Package rescue deletes pods that wait for a fenced GPU, so that their controllers replace them.
//
// The scheduler never moves a pod that it has bound, and the kubelet tries a refused one for ever.
package rescue

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	coreclient "k8s.io/client-go/kubernetes/typed/core/v1"
	resourceclient "k8s.io/client-go/kubernetes/typed/resource/v1"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/state"
)

const requestTimeout = 10 * time.Second

// Config configures a [Rescuer].
type Config struct {
	NodeName string
	// Delay is how long after its first refusal a pod is deleted.
	Delay  time.Duration
	Claims resourceclient.ResourceClaimsGetter
	Pods   coreclient.PodsGetter
	// OnDeleted is told of each deletion.
	OnDeleted func(*corev1.Pod, *state.FencedError)
}

// Rescuer deletes a pod if a controller owns it, none of its containers ever started, it is its
// claim's only consumer, and the fence for which that claim was refused still stands.
type Rescuer struct {
	config Config
	state  *state.DeviceState

	// mu guards waiting, which Prepare changes while Run reads it.
	mu sync.Mutex
	// waiting has the refusals by claim. One that is dropped comes back with the kubelet's next try.
	waiting map[types.UID]refusal
}

type refusal struct {
	claim state.Claim
	pod   resourceapi.ResourceClaimConsumerReference
	cause *state.FencedError
	since time.Time
}

// New returns a Rescuer that has started nothing.
func New(config Config, devices *state.DeviceState) *Rescuer {
	return &Rescuer{config: config, state: devices, waiting: map[types.UID]refusal{}}
}

// Refused notes that a claim was refused for a fenced device. It makes no request.
func (r *Rescuer) Refused(claim *resourceapi.ResourceClaim, cause *state.FencedError) {
	pod, alone := onlyPod(claim)
	r.mu.Lock()
	defer r.mu.Unlock()
	if !alone {
		delete(r.waiting, claim.UID)
		return
	}
	next := refusal{state.Claim{UID: string(claim.UID), Namespace: claim.Namespace, Name: claim.Name}, pod, cause, time.Now()}
	if earlier, found := r.waiting[claim.UID]; found && earlier.pod == pod {
		next.since = earlier.since
	}
	r.waiting[claim.UID] = next
}

// Forget notes that a claim no longer waits for a fenced device.
func (r *Rescuer) Forget(claim types.UID) {
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.waiting, claim)
}

// Run deletes pods until ctx ends.
func (r *Rescuer) Run(ctx context.Context) {
	failing := false
	wait.JitterUntilWithContext(ctx, func(ctx context.Context) {
		r.mu.Lock()
		waiting := maps.Clone(r.waiting)
		r.mu.Unlock()
		for uid, w := range waiting {
			if time.Since(w.since) < r.config.Delay {
				continue
			}
			err := r.rescue(ctx, w)
			if err == nil || apierrors.IsNotFound(err) {
				err = nil
				r.Forget(uid)
			} else if !failing && ctx.Err() == nil {
				// The pod goes on waiting, as it would without us.
				klog.FromContext(ctx).Error(err, "Cannot delete a refused pod, and will try again", "pod", klog.KRef(w.claim.Namespace, w.pod.Name))
			}
			failing = err != nil
		}
	}, r.config.Delay/12, 0.2, true)
}

// rescue deletes the pod, if it should be. It trusts nothing that was true at the refusal.
func (r *Rescuer) rescue(ctx context.Context, w refusal) error {
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	claim, err := r.config.Claims.ResourceClaims(w.claim.Namespace).Get(ctx, w.claim.Name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("get its claim: %w", err)
	}
	if consumer, alone := onlyPod(claim); string(claim.UID) != w.claim.UID || !alone || consumer != w.pod {
		return nil
	}
	pods := r.config.Pods.Pods(w.claim.Namespace)
	pod, err := pods.Get(ctx, w.pod.Name, metav1.GetOptions{})
	if err != nil {
		return fmt.Errorf("get it: %w", err)
	}
	if pod.UID != w.pod.UID || pod.Spec.NodeName != r.config.NodeName || metav1.GetControllerOf(pod) == nil ||
		pod.DeletionTimestamp != nil || everStarted(pod) || !r.stillFenced(w.cause) {
		return nil
	}
	// With the version, a pod that has started since it was read is spared.
	unchanged := &metav1.Preconditions{UID: &pod.UID, ResourceVersion: &pod.ResourceVersion}
	if err := pods.Delete(ctx, pod.Name, metav1.DeleteOptions{Preconditions: unchanged}); err != nil {
		return err
	}
	klog.FromContext(ctx).Info("Refused pod deleted", "pod", klog.KObj(pod), "claim", klog.KObj(claim),
		"device", w.cause.Device.Name, "cause", w.cause.Fault.Explain().Cause)
	r.config.OnDeleted(pod, w.cause)
	return nil
}

// stillFenced asks for the same fault, since the claim may tolerate any other.
func (r *Rescuer) stillFenced(cause *state.FencedError) bool {
	device, _ := r.state.Snapshot().Device(cause.Device.Name)
	return slices.ContainsFunc(device.Fences, func(f state.Fence) bool { return f.Fault.Is(cause.Fault) })
}

func onlyPod(claim *resourceapi.ResourceClaim) (pod resourceapi.ResourceClaimConsumerReference, found bool) {
	if consumers := claim.Status.ReservedFor; len(consumers) == 1 && consumers[0].APIGroup == "" && consumers[0].Resource == "pods" {
		return consumers[0], true
	}
	return pod, false
}

// everStarted also knows a pod that ran before a reboot, and is Pending again.
func everStarted(pod *corev1.Pod) bool {
	containers := slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
	return pod.Status.Phase != corev1.PodPending || slices.ContainsFunc(containers, func(c corev1.ContainerStatus) bool {
		return c.ContainerID != "" || c.RestartCount > 0 || c.State.Running != nil || c.State.Terminated != nil || c.LastTerminationState.Terminated != nil
	})
}
