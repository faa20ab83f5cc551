package kubectl

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/util/retry"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

const (
	pollInterval = 200 * time.Millisecond
	// pluginTimeout outlasts the 15 s for which the plugin waits for NVML.
	pluginTimeout = 30 * time.Second
	// suspicion is how long a plugin may take before we check that it is there at all.
	suspicion = 3 * time.Second
)

// A request is one change to a GPU's spec.
type request struct {
	// edit may run several times, on newer versions of the object.
	edit func(*v1alpha1.GPUSpec)
	// outcome says what came of it, once the plugin has acted. Its error is a result that was not wanted.
	outcome func(*v1alpha1.GPU) (string, error)
}

// planner returns the request for a GPU as it is now.
type planner func(*v1alpha1.GPU) request

// waiting says how long to wait for the plugin.
type waiting struct {
	wait    bool
	timeout time.Duration
}

// actCommand completes a command that makes a request of each GPU that it names.
func (a app) actCommand(cmd *cobra.Command, prepare func(context.Context, *cluster, *printer) (planner, error)) *cobra.Command {
	var w waiting
	cmd.Flags().BoolVar(&w.wait, "wait", true, "Wait until the plugin has acted.")
	cmd.Flags().DurationVar(&w.timeout, "timeout", pluginTimeout, "How long to wait. 0 means for ever.")
	cmd.Args, cmd.ValidArgsFunction = needGPUs, a.completeGPUs
	cmd.RunE = a.run(func(ctx context.Context, c *cluster, out *printer, args []string) error {
		if err := checkTimeout(w.timeout); err != nil {
			return err
		}
		plan, err := prepare(ctx, c, out)
		if err != nil {
			return err
		}
		gpus, err := c.findAll(ctx, args)
		if err != nil {
			return err
		}
		return c.act(ctx, out, gpus, plan, w)
	})
	return cmd
}

func checkTimeout(timeout time.Duration) error {
	if timeout < 0 {
		return fmt.Errorf("--timeout is %s, and must not be negative", timeout)
	}
	return nil
}

// deadline tells whether a timeout that starts now has passed. Unlike a context's, it cuts no request short.
func deadline(timeout time.Duration) (passed func() bool) {
	start := time.Now()
	return func() bool { return timeout > 0 && time.Since(start) >= timeout }
}

// act writes all the requests before it waits for any, so that a dead node holds up no other.
func (c *cluster) act(ctx context.Context, out *printer, gpus []*v1alpha1.GPU, plan planner, w waiting) error {
	requests, written := make([]request, len(gpus)), make([]*v1alpha1.GPU, len(gpus))
	errs := make([]error, len(gpus))
	for i, g := range gpus {
		requests[i] = plan(g)
		written[i], errs[i] = c.write(ctx, g.Name, requests[i])
	}
	late, suspicious := deadline(w.timeout), deadline(suspicion)
	for i, g := range gpus {
		outcome := "requested"
		if errs[i] == nil && w.wait {
			var acted *v1alpha1.GPU
			if acted, errs[i] = c.await(ctx, written[i], requests[i], late, suspicious); errs[i] == nil {
				outcome, errs[i] = requests[i].outcome(acted)
			}
		}
		if errs[i] != nil {
			errs[i] = fmt.Errorf("%s: %w", nameOf(g), errs[i])
		} else {
			out.linef("%s: %s", nameOf(g), outcome)
		}
	}
	return errors.Join(errs...)
}

func (c *cluster) write(ctx context.Context, name string, r request) (g *v1alpha1.GPU, err error) {
	err = retry.RetryOnConflict(wait.Backoff{Steps: 10, Duration: 10 * time.Millisecond, Factor: 1.5, Jitter: 1}, func() error {
		if g, err = c.gpus.Get(ctx, name, metav1.GetOptions{}); err == nil {
			r.edit(&g.Spec)
			g, err = c.gpus.Update(ctx, g, metav1.UpdateOptions{})
		}
		return err
	})
	return g, err
}

// await returns the GPU once the plugin has acted on what was written.
func (c *cluster) await(ctx context.Context, written *v1alpha1.GPU, r request, late, suspicious func() bool) (g *v1alpha1.GPU, err error) {
	const stands = "the request is saved, but the plugin has not acted on it"
	node, checked := written.Spec.NodeName, false
	err = wait.PollUntilContextCancel(ctx, pollInterval, true, func(ctx context.Context) (bool, error) {
		g, err = c.gpus.Get(ctx, written.Name, metav1.GetOptions{})
		switch {
		case apierrors.IsNotFound(err): // The plugin will create it again.
		case err != nil:
			return false, err
		case g.UID != written.UID:
			written, err = c.write(ctx, g.Name, r)
			return false, err
		case g.Status.ObservedGeneration >= written.Generation:
			return true, nil
		}
		if !checked && (suspicious() || late()) {
			checked = true
			// Without the right to check, the wait just runs its course.
			if state, err := c.readNodeState(ctx, node); err == nil && silent(state) {
				problem, next := nodeProblem(node, state)
				return false, fmt.Errorf("%s, since %s: %s", stands, problem, next)
			}
		}
		switch m := g.Status.Maintenance; {
		case !late():
			return false, nil
		case m != nil && m.Phase == v1alpha1.MaintenanceStarting:
			return false, errStillOpen
		}
		return false, fmt.Errorf("%s in time: see the log of the gpuward pod on %s", stands, node)
	})
	return g, err
}

// standing says whether a GPU gets new work, and why not.
func standing(g *v1alpha1.GPU) string {
	switch {
	case g.Status.Fenced:
		return "still fenced: " + g.Status.Cause
	case g.Status.Health != v1alpha1.Healthy:
		return fmt.Sprintf("not fenced, but %s: %s", g.Status.Health, g.Status.Cause)
	}
	return "in service"
}
