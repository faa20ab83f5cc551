package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/labels"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/pkg/api/inventory"
)

// maxProblems keeps each table of status within a screen.
const maxProblems = 20

func (a app) statusCommand() *cobra.Command {
	return a.fleetCommand(printStatus, "wide lists every GPU; json and yaml print the inventory.", &cobra.Command{
		Use:   "status [NODE]",
		Short: "Show the fleet in a few lines, problems first",
		Example: `  kubectl gpuward status
  kubectl gpuward status node1 -o wide`,
	})
}

func (a app) inventoryCommand() *cobra.Command {
	return a.fleetCommand(printInventory, "wide counts each node; json and yaml also list each GPU.", &cobra.Command{
		Use:   "inventory [NODE]",
		Short: "Count the physical GPUs: total, healthy, allocated and free",
		Long: `Count the physical GPUs: total, healthy, allocated and free.

A GPU is allocated if a claim holds all of it, one of its MIG devices or a share. It is free if a
new pod can have it, so a node that is cordoned, is not Ready or has lost its plugin has none free.`,
		Example: `  kubectl gpuward inventory
  kubectl gpuward inventory -l pool=training -o json | jq .free`,
	})
}

// fleetCommand completes a command that shows the inventory in its own way.
func (a app) fleetCommand(show func(out *printer, all *inventory.Inventory, wide bool), formats string, cmd *cobra.Command) *cobra.Command {
	var s scope
	var output format
	output.addTo(cmd, formats)
	cmd.Flags().StringVarP(&s.labels, "selector", "l", "", "Only the nodes whose labels match, such as pool=training.")
	cmd.Args, cmd.ValidArgsFunction = cobra.MaximumNArgs(1), a.completeNodes
	cmd.RunE = a.run(func(ctx context.Context, c *cluster, out *printer, args []string) error {
		if _, err := labels.Parse(s.labels); err != nil {
			return fmt.Errorf("--selector: %w", err)
		}
		s.node = strings.ToLower(strings.Trim(strings.Join(args, ""), " /"))
		all, err := c.readInventory(ctx, s)
		switch {
		case err != nil:
			return err
		case s.node != "" && len(all.Nodes) == 0:
			return fmt.Errorf("there is no node %q with GPUs: 'kubectl get gpus' lists them, and 'kubectl gpuward describe' shows one", args[0])
		case output.isData():
			return out.data(output, all)
		}
		show(out, all, output == formatWide)
		return nil
	})
	return cmd
}

func printInventory(out *printer, all *inventory.Inventory, wide bool) {
	row := func(c inventory.Counts, cells ...string) []string {
		return append(cells, strconv.Itoa(c.Total), strconv.Itoa(c.Healthy), strconv.Itoa(c.Allocated), strconv.Itoa(c.Free))
	}
	if wide {
		rows := [][]string{{"NODE", "STATE", "PRODUCT", "TOTAL", "HEALTHY", "ALLOCATED", "FREE"}}
		for _, node := range all.Nodes {
			for _, p := range node.Products {
				rows = append(rows, row(p.Counts, node.Name, string(node.State), p.Name))
			}
			if len(node.Products) == 0 {
				rows = append(rows, row(node.Counts, node.Name, string(node.State), ""))
			}
		}
		out.table("", rows)
		out.linef("")
	}
	rows := [][]string{{"PRODUCT", "TOTAL", "HEALTHY", "ALLOCATED", "FREE"}}
	for _, p := range all.Products {
		rows = append(rows, row(p.Counts, p.Name))
	}
	out.table("", append(rows, row(all.Counts, "all")))
}

// listedGPU is a row of status.
type listedGPU struct {
	*inventory.GPU
	node string
}

// The urgencies, the greatest first.
const (
	urgencyBrokenInUse = iota
	urgencyBroken
	urgencyFenced
	urgencyNoted
	urgencyNone
)

func (g listedGPU) urgency() int {
	switch {
	case g.Health == api.HealthUnhealthy && g.Allocated:
		return urgencyBrokenInUse
	case g.Health == api.HealthUnhealthy:
		return urgencyBroken
	case g.Fenced:
		return urgencyFenced
	case g.Health != api.HealthHealthy:
		return urgencyNoted
	}
	return urgencyNone
}

func printStatus(out *printer, all *inventory.Inventory, wide bool) {
	if len(all.Nodes) == 0 {
		out.linef("No node has GPUs. To see whether the plugin runs: kubectl get pods -A -l app.kubernetes.io/name=gpuward")
		return
	}
	var gpus []listedGPU
	var nodeRows [][]string
	verdicts := map[string]int{}
	for _, node := range all.Nodes {
		if node.State != inventory.NodeReady {
			problem, next := nodeProblem(node.Name, node.State)
			nodeRows = append(nodeRows, []string{node.Name, strconv.Itoa(node.Total), problem, next})
		}
		for i := range node.GPUs {
			g := listedGPU{&node.GPUs[i], node.Name}
			verdicts[g.Health]++
			// One line stands for all the GPUs of a silent node.
			if wide || g.urgency() != urgencyNone && !silent(node.State) {
				gpus = append(gpus, g)
			}
		}
	}
	slices.SortStableFunc(gpus, func(a, b listedGPU) int { return cmp.Compare(a.urgency(), b.urgency()) })

	header := []string{"GPU", "HEALTH", "FENCED", "ALLOCATED", "FOR", "CAUSE", "REMEDY"}
	if wide {
		header = slices.Insert(header, 1, "PRODUCT", "UUID")
	}
	gpuRows := make([][]string, len(gpus))
	for i, g := range gpus {
		gpuRows[i] = []string{g.node + "/" + g.Device, g.Health, yesNo(g.Fenced), yesNo(g.Allocated), age(g.Since), g.Cause, g.Remedy}
		if wide {
			gpuRows[i] = slices.Insert(gpuRows[i], 1, g.Product, g.UUID)
		}
	}
	printProblems(out, []string{"NODE", "GPUS", "PROBLEM", "NEXT"}, nodeRows, wide)
	printProblems(out, header, gpuRows, wide)

	healths := []string{fmt.Sprintf("%d healthy", all.Healthy)}
	if n := verdicts[api.HealthDegraded]; n > 0 {
		healths[0] += fmt.Sprintf(" (%d degraded)", n)
	}
	for _, verdict := range []string{api.HealthUnhealthy, api.HealthUnknown} {
		if n := verdicts[verdict]; n > 0 {
			healths = append(healths, fmt.Sprintf("%d %s", n, strings.ToLower(verdict)))
		}
	}
	out.linef("%s on %s: %s; %d allocated, %d free.", counted(all.Total, "GPU"), counted(len(all.Nodes), "node"), strings.Join(healths, ", "), all.Allocated, all.Free)
	if len(gpus) > 0 && gpus[0].urgency() != urgencyNone {
		out.linef("Next: kubectl gpuward describe %s/%s", gpus[0].node, gpus[0].Device)
	}
}

func printProblems(out *printer, header []string, rows [][]string, wide bool) {
	if len(rows) == 0 {
		return
	}
	shown := rows
	if !wide {
		shown = rows[:min(len(rows), maxProblems)]
	}
	out.table("", append([][]string{header}, shown...))
	if more := len(rows) - len(shown); more > 0 {
		out.linef("and %d more, which -o wide lists", more)
	}
	out.linef("")
}

// nodeProblem explains a state other than Ready, and gives the next step.
func nodeProblem(node string, state inventory.NodeState) (problem, next string) {
	switch state {
	case inventory.NodeUnschedulable:
		return "the node is cordoned", "kubectl uncordon " + node
	case inventory.NodeUnreported:
		return "the node has no GPU objects", "see the log of its plugin, which may be NVIDIA's"
	case inventory.NodePluginGone:
		return "the node's plugin is gone", "kubectl get pods -A --field-selector spec.nodeName=" + node
	default:
		return "the node is not Ready", "kubectl describe node " + node
	}
}
