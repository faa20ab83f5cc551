package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

func (a app) describeCommand() *cobra.Command {
	var output format
	cmd := &cobra.Command{
		Use:   "describe GPU...",
		Short: "Show a GPU's cause, history, pods and next steps",
		Example: `  kubectl gpuward describe node1/gpu-3
  kubectl gpuward describe GPU-5b1f3c0e-7a52-4d0b-9c1e-2f6a8d4b7e90 -o yaml`,
		Args:              needGPUs,
		ValidArgsFunction: a.completeGPUs,
		RunE: a.run(func(ctx context.Context, c *cluster, out *printer, args []string) error {
			gpus, err := c.findAll(ctx, args)
			if err != nil {
				return err
			}
			if output.isData() {
				return printObjects(out, output, gpus)
			}
			for i, g := range gpus {
				if i > 0 {
					out.linef("")
				}
				c.describe(ctx, out, g, output == formatWide)
			}
			return nil
		}),
	}
	output.addTo(cmd, "wide adds the conditions; json and yaml print the GPU object.")
	return cmd
}

// printObjects prints one object or a List, as kubectl get does.
func printObjects(out *printer, f format, gpus []*v1alpha1.GPU) error {
	list := v1alpha1.GPUList{TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "List"}}
	for _, g := range gpus {
		g.APIVersion, g.Kind, g.ManagedFields = v1alpha1.APIVersion, v1alpha1.Kind, nil
		list.Items = append(list.Items, *g)
	}
	if len(gpus) == 1 {
		return out.data(f, gpus[0])
	}
	return out.data(f, list)
}

// describe only warns if the node or the pods cannot be read: the rest is worth having.
func (c *cluster) describe(ctx context.Context, out *printer, g *v1alpha1.GPU, wide bool) {
	state, stateErr := c.readNodeState(ctx, g.Spec.NodeName)
	if stateErr != nil {
		out.warnf("cannot tell whether this is up to date: %s", explain(stateErr)[0])
	}
	pods, podsErr := c.podsOn(ctx, g)
	if podsErr != nil {
		out.warnf("cannot show the GPU's pods: %s", explain(podsErr)[0])
	}

	status := &g.Status
	health, steps := string(cmp.Or(status.Health, v1alpha1.Unknown)), nextSteps(g, podsErr != nil || slices.ContainsFunc(pods, isUser))
	if silent(state) {
		problem, next := nodeProblem(g.Spec.NodeName, state)
		health, steps = fmt.Sprintf("%s, since %s; it was last %s", v1alpha1.Unknown, problem, health), []string{next}
	}
	facts := [][]string{
		{"GPU:", nameOf(g)},
		{"Health:", health},
		{"Fenced:", yesNo(status.Fenced)},
		{"Cause:", status.Cause},
		{"Remedy:", status.Remedy},
		{"Maintenance:", describeMaintenance(status.Maintenance)},
		{"Product:", status.Product},
		{"UUID:", status.UUID},
		{"Serial:", status.Serial},
		{"PCI address:", status.PCIAddress},
		{"Driver:", status.DriverVersion},
	}
	if monitored := meta.FindStatusCondition(status.Conditions, v1alpha1.ConditionMonitored); monitored != nil && monitored.Status != metav1.ConditionTrue {
		facts = append(facts, []string{"Not monitored:", cmp.Or(monitored.Message, monitored.Reason)})
	}
	if status.ObservedGeneration < g.Generation {
		facts = append(facts, []string{"Pending:", "the plugin has not yet acted on the latest request"})
	}
	out.table("", slices.DeleteFunc(facts, func(row []string) bool { return row[1] == "" }))

	section(out, "Faults", status.Faults, []string{"SINCE", "HEALTH", "SOURCE", "CAUSE", "CLEARED BY"}, func(f v1alpha1.Fault) []string {
		return []string{stamp(f.Since.Time), string(f.Health), f.Source, f.Cause, f.ClearedBy}
	})
	section(out, "Holds", g.Spec.Holds, []string{"NAME", "TYPE", "TIME", "BY", "REASON"}, func(h v1alpha1.Hold) []string {
		return []string{h.Name, string(h.Type), describeHoldTime(holdStatus(g, h.Name)), h.By, h.Reason}
	})
	section(out, "History", status.RecentFaults, []string{"SINCE", "ENDED", "HEALTH", "CAUSE"}, func(f v1alpha1.Fault) []string {
		return []string{stamp(f.Since.Time), stamp(cmp.Or(f.Ended, &f.Since).Time), string(f.Health), f.Cause}
	})
	section(out, "Pods", pods, []string{"NAME", "STATE", "HAS"}, func(p gpuPod) []string {
		has := strings.Join(p.devices, ", ")
		if p.watcher {
			has += " (admin access)"
		}
		return []string{p.String(), p.state(), has}
	})
	if wide {
		section(out, "Conditions", status.Conditions, []string{"TYPE", "STATUS", "SINCE", "REASON", "MESSAGE"}, func(c metav1.Condition) []string {
			return []string{c.Type, string(c.Status), stamp(c.LastTransitionTime.Time), c.Reason, c.Message}
		})
	}
	section(out, "Next", steps, nil, func(step string) []string { return []string{step} })
}

// section prints a titled table, unless it would be empty.
func section[T any](out *printer, title string, items []T, header []string, row func(T) []string) {
	if len(items) == 0 {
		return
	}
	var rows [][]string
	if header != nil {
		rows = append(rows, header)
	}
	for _, item := range items {
		rows = append(rows, row(item))
	}
	out.write("\n" + title + ":\n")
	out.table("  ", rows)
}

func describeHoldTime(h *v1alpha1.HoldStatus) string {
	switch {
	case h == nil:
		return "not yet seen by the plugin"
	case h.Expired:
		return "expired"
	case h.Until != nil:
		return "until " + stamp(h.Until.Time)
	}
	return "since " + stamp(h.Since.Time)
}

func describeMaintenance(m *v1alpha1.MaintenanceStatus) string {
	switch {
	case !isOpen(m):
		return ""
	case m.Until != nil:
		return fmt.Sprintf("%s, until %s", m.Phase, stamp(m.Until.Time))
	}
	return string(m.Phase)
}

// nextSteps turns the plugin's remedy into commands.
func nextSteps(g *v1alpha1.GPU, inUse bool) (steps []string) {
	command := func(verb string) string { return "kubectl gpuward " + verb + " " + nameOf(g) }
	node, remedy := g.Spec.NodeName, ""
	if len(g.Status.Faults) > 0 {
		remedy = g.Status.Faults[0].Remedy
	}
	reset := fmt.Sprintf("on %s: nvidia-smi --gpu-reset -i %s", node, cmp.Or(g.Status.UUID, g.Status.PCIAddress))

	var repair []string
	switch m := g.Status.Maintenance; {
	case isOpen(m) && m.Phase == v1alpha1.MaintenanceReady:
		repair = []string{reset, command("maintenance end")}
	case isOpen(m):
		steps = []string{"wait for the plugin to let go of the GPU; if it does not within a minute, reboot " + node}
	case strings.HasPrefix(remedy, "reset the GPU"):
		repair = []string{command("maintenance start"), reset, command("maintenance end")}
	case strings.Contains(remedy, "reboot the node"):
		steps = []string{"kubectl drain " + node + " --ignore-daemonsets", "on " + node + ": " + remedy, "kubectl uncordon " + node}
	case remedy != "" && g.Status.Faults[0].Health == v1alpha1.Unhealthy:
		repair = []string{remedy}
	}
	condemned := slices.ContainsFunc(g.Spec.Holds, func(h v1alpha1.Hold) bool { return h.Type == v1alpha1.HoldVerdict })
	drain := inUse && (len(repair) > 0 || len(steps) == 0 && condemned)
	if drain {
		steps = append(steps, command("drain"))
	}
	steps = append(steps, repair...)

	for _, h := range g.Spec.Holds {
		switch status := holdStatus(g, h.Name); {
		case status != nil && status.Expired, h.Name == cordonHold:
		case h.Name == drillHold:
			steps = append(steps, command("drill --end"))
		default:
			steps = append(steps, command("uncordon --hold "+h.Name))
		}
	}
	if drain || hasHold(&g.Spec, cordonHold) {
		steps = append(steps, command("uncordon"))
	}
	return steps
}
