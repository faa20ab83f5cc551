package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	corev1 "k8s.io/api/core/v1"
	policyv1 "k8s.io/api/policy/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

type drainOptions struct {
	reason        string
	force, dryRun bool
	gracePeriod   int64
	timeout       time.Duration
}

func (a app) drainCommand() *cobra.Command {
	var o drainOptions
	cmd := &cobra.Command{
		Use:   "drain GPU...",
		Short: "Cordon a GPU and evict its pods",
		Long: `Cordon a GPU, evict the pods that have all of it, one of its MIG devices or a share, and wait until
they are gone. Disruption budgets are honoured. Other pods stay, as do those with admin access.

The GPU stays cordoned until it is uncordoned.`,
		Example: `  kubectl gpuward drain node1/gpu-3 --dry-run
  kubectl gpuward drain node1/gpu-3 --reason "XID 119"`,
		Args:              needGPUs,
		ValidArgsFunction: a.completeGPUs,
		RunE: a.run(func(ctx context.Context, c *cluster, out *printer, args []string) error {
			return c.drain(ctx, out, args, o)
		}),
	}
	f := cmd.Flags()
	f.StringVar(&o.reason, "reason", "", `The cordon's reason. Without it, a cordon that is there stays as it is, and a new one says "drained".`)
	f.BoolVar(&o.force, "force", false, "Also evict pods that no controller will replace.")
	f.BoolVar(&o.dryRun, "dry-run", false, "Only list the pods that would be evicted.")
	f.Int64Var(&o.gracePeriod, "grace-period", -1, "Seconds that each pod has to stop. If negative, the pod's own setting applies.")
	f.DurationVar(&o.timeout, "timeout", 10*time.Minute, "How long to wait for the pods to go. 0 means for ever.")
	return cmd
}

func (c *cluster) drain(ctx context.Context, out *printer, args []string, o drainOptions) error {
	if err := checkTimeout(o.timeout); err != nil {
		return err
	}
	gpus, err := c.findAll(ctx, args)
	if err != nil {
		return err
	}
	hold, err := c.newHold(ctx, cordonHold, v1alpha1.HoldCordon, cmp.Or(o.reason, "drained"))
	if err != nil {
		return err
	}
	// A drain that cannot go through changes nothing.
	pods, err := c.podsToEvict(ctx, gpus, o.force)
	if err != nil {
		return err
	}
	if o.dryRun {
		for _, p := range pods {
			out.linef("%s: would be evicted", p)
		}
		out.linef("%s to evict (dry run)", counted(len(pods), "pod"))
		return nil
	}

	// Until the plugin has fenced the GPU, an evicted pod's successor could get it again.
	err = c.act(ctx, out, gpus, func(g *v1alpha1.GPU) request {
		r := cordon(hold)
		if o.reason == "" && hasHold(&g.Spec, cordonHold) {
			r.edit = func(*v1alpha1.GPUSpec) {}
		}
		return r
	}, waiting{wait: true, timeout: min(cmp.Or(o.timeout, pluginTimeout), pluginTimeout)})
	if err != nil {
		return err
	}
	if pods, err = c.podsToEvict(ctx, gpus, o.force); err != nil {
		return err
	}
	if err := c.evictAll(ctx, out, pods, o); err != nil {
		return err
	}

	// Newcomers are not evicted: the successors of pods that share a claim would come for ever.
	if pods, err = c.podsToEvict(ctx, gpus, true); err != nil {
		return err
	} else if len(pods) > 0 {
		return fmt.Errorf("%s got the GPU during the drain: drain again or, if they share a claim that stays allocated, scale their workload to zero", listPods(pods))
	}
	for _, g := range gpus {
		out.linef("%[1]s: drained; to return it to service: kubectl gpuward uncordon %[1]s", nameOf(g))
	}
	return nil
}

func isUser(p gpuPod) bool { return !p.watcher }

func listPods(pods []gpuPod) string {
	names := make([]string, len(pods))
	for i, p := range pods {
		names[i] = p.String()
	}
	return strings.Join(names, ", ")
}

func (c *cluster) podsToEvict(ctx context.Context, gpus []*v1alpha1.GPU, force bool) ([]gpuPod, error) {
	var all, bare []gpuPod
	for _, g := range gpus {
		pods, err := c.podsOn(ctx, g)
		if err != nil {
			return nil, err
		}
		for _, p := range pods {
			if !isUser(p) || slices.ContainsFunc(all, func(other gpuPod) bool { return other.UID == p.UID }) {
				continue
			}
			all = append(all, p)
			if metav1.GetControllerOf(p) == nil && p.DeletionTimestamp == nil {
				bare = append(bare, p)
			}
		}
	}
	if len(bare) > 0 && !force {
		return nil, fmt.Errorf("no controller would replace %s: to evict anyway, add --force", listPods(bare))
	}
	return all, nil
}

// evictAll prints a line whenever a pod's state changes.
func (c *cluster) evictAll(ctx context.Context, out *printer, pods []gpuPod, o drainOptions) error {
	total, late := len(pods), deadline(o.timeout)
	states := map[string]string{}
	return wait.PollUntilContextCancel(ctx, time.Second, true, func(ctx context.Context) (bool, error) {
		var left []gpuPod
		for i, p := range pods {
			state, err := c.evict(ctx, p, o.gracePeriod)
			switch {
			case err != nil:
				return false, fmt.Errorf("evict %s: %w", p, err)
			case state == "":
				out.linef("%s: gone (%d of %d)", p, total-len(pods)+i+1-len(left), total)
				continue
			case state != states[p.String()]:
				out.linef("%s: %s", p, state)
			}
			left, states[p.String()] = append(left, p), state
		}
		if pods = left; len(pods) > 0 && late() {
			return false, fmt.Errorf("%d of %s left after %s (%s: %s): the GPU stays cordoned, so drain again to go on",
				len(pods), counted(total, "pod"), o.timeout, pods[0], states[pods[0].String()])
		}
		return len(pods) == 0, nil
	})
}

// evict takes a pod one step towards its end, and says where it stands, or nothing once it is gone.
func (c *cluster) evict(ctx context.Context, p gpuPod, gracePeriod int64) (string, error) {
	const stopping = "evicted, and stopping"
	now, err := c.kube.CoreV1().Pods(p.Namespace).Get(ctx, p.Name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err), err == nil && now.UID != p.UID:
		return "", nil
	case err != nil:
		return "", err
	case now.DeletionTimestamp != nil:
		return stopping, nil
	}

	eviction := &policyv1.Eviction{
		ObjectMeta:    metav1.ObjectMeta{Namespace: p.Namespace, Name: p.Name},
		DeleteOptions: &metav1.DeleteOptions{Preconditions: metav1.NewUIDPreconditions(string(p.UID))},
	}
	if gracePeriod >= 0 {
		eviction.DeleteOptions.GracePeriodSeconds = &gracePeriod
	}
	// The client's own retries would sit out a Retry-After ten times over, in silence.
	err = c.kube.CoreV1().RESTClient().Post().Namespace(p.Namespace).Resource("pods").Name(p.Name).SubResource("eviction").
		Body(eviction).MaxRetries(0).Do(ctx).Error()
	if cause, blocked := apierrors.StatusCause(err, policyv1.DisruptionBudgetCause); blocked {
		return "waiting: " + cause.Message, nil
	}
	switch {
	case err == nil, apierrors.IsNotFound(err):
		return stopping, nil
	case apierrors.IsTooManyRequests(err), apierrors.IsConflict(err), apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause):
		return "waiting: " + err.Error(), nil
	}
	return "", err
}
