package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"os"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"sigs.k8s.io/yaml"

	"github.com/gpuward/gpuward/internal/control"
	"github.com/gpuward/gpuward/internal/plugin"
	"github.com/gpuward/gpuward/internal/publish"
	"github.com/gpuward/gpuward/internal/state"
)

func newInspectCommand() *cobra.Command {
	o := &options{}
	var format string
	cmd := &cobra.Command{
		Use:   "inspect",
		Short: "Show this node's GPUs and their health",
		Long: `Show this node's GPUs and their health. It needs no cluster and changes nothing.

It probes the GPUs and adds the verdicts that the plugin has saved. With -o it prints the
ResourceSlices that the plugin would publish.`,
		Example: `  gpuward inspect
  gpuward inspect -o yaml --nvidia-driver-root /run/nvidia/driver`,
		Args: cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			ctx := cmd.Context()
			if o.logging.Verbosity == 0 {
				ctx = klog.NewContext(ctx, logr.Discard())
			}
			snapshot, err := plugin.Inspect(ctx, o.plugin)
			if err != nil {
				return err
			}
			switch {
			case format != "table":
				err = printSlices(cmd.OutOrStdout(), snapshot, o.plugin, format)
			case len(snapshot.GPUs) > 0:
				err = printGPUs(cmd.OutOrStdout(), control.Summarize(snapshot))
			}
			if snapshot.NoNVML != "" && !snapshot.Maintenance.Active() {
				return errors.Join(err, errors.New(snapshot.NoNVML))
			}
			return err
		},
	}
	cmd.Flags().VarP(newChoice(&format, "table", "json", "yaml"), "output", "o", "Output format.")
	o.addTo(cmd, o.stateFlags, o.nodeFlags, o.healthFlags, o.loggingFlags)
	return cmd
}

func printSlices(out io.Writer, snapshot *state.Snapshot, config plugin.Config, format string) error {
	hostname, _ := os.Hostname() // As the kubelet does, for want of a name.
	nodeName := cmp.Or(config.NodeName, strings.ToLower(hostname), "localhost")
	list := resourceapi.ResourceSliceList{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "List"},
		Items:    publish.Render(snapshot, nodeName, publish.Features{Taints: config.FenceMode != publish.Withhold, Counters: publish.CountersApart, Shares: config.Shares}),
	}
	for i := range list.Items {
		list.Items[i].SetGroupVersionKind(resourceapi.SchemeGroupVersion.WithKind("ResourceSlice"))
		list.Items[i].Spec.Pool.Generation = 1
	}
	text, err := json.MarshalIndent(list, "", "  ")
	if text = append(text, '\n'); err == nil && format == "yaml" {
		text, err = yaml.JSONToYAML(text)
	}
	if err == nil {
		_, err = out.Write(text)
	}
	return err
}
