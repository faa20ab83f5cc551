package kubectl

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

var errStillOpen = errors.New("maintenance has started, but the plugin still holds the GPU open: if that lasts, a call is stuck in the driver, so reboot the node")

func (a app) clearCommand() *cobra.Command {
	return a.actCommand(&cobra.Command{
		Use:   "clear GPU...",
		Short: "Say that a GPU's faults are over",
		Long: `Say that a GPU's faults are over, as after a repair that the plugin could not see. The plugin
probes the GPU again, and a fault that the probe still shows stays. Holds stay too.`,
		Example: "  kubectl gpuward clear node1/gpu-3",
	}, func(context.Context, *cluster, *printer) (planner, error) { return clearFaults, nil })
}

func clearFaults(before *v1alpha1.GPU) request {
	var ids []string
	for _, f := range before.Status.Faults {
		ids = append(ids, f.ID)
	}
	slices.Sort(ids)
	return request{
		edit: func(spec *v1alpha1.GPUSpec) { spec.ClearFaults = slices.Compact(slices.Clone(ids)) },
		outcome: func(g *v1alpha1.GPU) (string, error) {
			switch faults := g.Status.Faults; {
			case len(faults) > 0:
				return "", fmt.Errorf("a fault stays (%s): %s", faults[0].Cause, faults[0].Remedy)
			case len(ids) == 0:
				return "had no fault to clear; " + standing(g), nil
			}
			return fmt.Sprintf("cleared %s; %s", counted(len(ids), "fault"), standing(g)), nil
		},
	}
}

func (a app) maintenanceCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "maintenance",
		Short: "Let a GPU be reset",
		Long: `Fence a GPU, and have its node's plugin close every NVML handle for a limited time, since an open
one makes a reset fail. The node's other GPUs stay in service.`,
		Example: `  kubectl gpuward maintenance start node1/gpu-3 --for 10m
  ssh node1 nvidia-smi --gpu-reset -i GPU-...
  kubectl gpuward maintenance end node1/gpu-3`,
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return fmt.Errorf("%q is not a maintenance command: use start or end, then the GPUs", args[0])
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error { return cmd.Help() },
	}

	var length time.Duration
	start := &cobra.Command{
		Use:     "start GPU...",
		Short:   "Open or extend the window in which a GPU can be reset",
		Example: "  kubectl gpuward maintenance start node1/gpu-3 --for 10m",
	}
	start.Flags().DurationVar(&length, "for", 15*time.Minute, "When the window closes by itself.")
	cmd.AddCommand(a.actCommand(start, func(ctx context.Context, c *cluster, out *printer) (planner, error) {
		seconds, err := toSeconds(length)
		return func(g *v1alpha1.GPU) request {
			// Only advice: a reset tells of a process in its way, too.
			if pods, err := c.podsOn(ctx, g); err == nil && slices.ContainsFunc(pods, isUser) {
				out.warnf("%[1]s is in use by %[2]s, so a reset may fail: kubectl gpuward drain %[1]s", nameOf(g), listPods(pods))
			}
			return startMaintenance(seconds)
		}, err
	}))

	var noReset bool
	end := &cobra.Command{
		Use:   "end GPU...",
		Short: "Close the window, and vouch that the GPU was reset",
		Long:  "Close the window, and vouch that the GPU was reset. A passing probe then lifts the faults that need a reset.",
		Example: `  kubectl gpuward maintenance end node1/gpu-3
  kubectl gpuward maintenance end node1/gpu-3 --no-reset`,
	}
	end.Flags().BoolVar(&noReset, "no-reset", false, "The GPU was not reset, so its faults stay.")
	cmd.AddCommand(a.actCommand(end, func(context.Context, *cluster, *printer) (planner, error) {
		return func(g *v1alpha1.GPU) request { return endMaintenance(g, !noReset) }, nil
	}))
	return cmd
}

func isOpen(m *v1alpha1.MaintenanceStatus) bool {
	return m != nil && (m.Phase == v1alpha1.MaintenanceStarting || m.Phase == v1alpha1.MaintenanceReady)
}

func startMaintenance(seconds int32) request {
	id := rand.Text()
	return request{
		edit: func(spec *v1alpha1.GPUSpec) {
			spec.Maintenance = &v1alpha1.Maintenance{ID: id, DurationSeconds: seconds}
		},
		outcome: func(g *v1alpha1.GPU) (string, error) {
			switch m := g.Status.Maintenance; {
			case !isOpen(m) || m.Until == nil:
				return "", errors.New("the window has closed already: start again, with a longer --for")
			case m.Phase == v1alpha1.MaintenanceStarting:
				return "", errStillOpen
			default:
				return "can be reset until " + stamp(m.Until.Time), nil
			}
		},
	}
}

func endMaintenance(before *v1alpha1.GPU, wasReset bool) request {
	asked, window := before.Spec.Maintenance, before.Status.Maintenance
	outcome := "maintenance ended"
	if !isOpen(window) && (asked == nil || asked.Done) {
		outcome = "was not in maintenance"
	}
	var next *v1alpha1.Maintenance
	if wasReset {
		next = &v1alpha1.Maintenance{ID: rand.Text(), Done: true}
		// A new ID ends a window that was opened on the node. The old one also counts after its window has expired.
		if asked != nil && (!isOpen(window) || window.ID != "") {
			next.ID, next.DurationSeconds = asked.ID, asked.DurationSeconds
		}
	}
	return request{
		edit: func(spec *v1alpha1.GPUSpec) { spec.Maintenance = next },
		outcome: func(g *v1alpha1.GPU) (string, error) {
			if isOpen(g.Status.Maintenance) {
				return "", errors.New("it is still in a window that was opened on the node: let that expire, or end it without --no-reset")
			}
			return outcome + "; " + standing(g), nil
		},
	}
}
