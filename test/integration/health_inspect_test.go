package integration

import (
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/harness"
	"github.com/gpuward/gpuward/test/sim"
)

// wantRow checks the row of a table that has the first text.
func (r *healthRig) wantRow(table string, texts ...string) {
	r.t.Helper()
	rows := strings.Split(table, "\n")
	i := slices.IndexFunc(rows, func(row string) bool { return strings.Contains(row, texts[0]) })
	if i < 0 {
		r.t.Fatalf("no row has %q:\n%s", texts[0], table)
	}
	r.wantText("the row", rows[i], texts...)
}

func TestInspectShowsHealthWithoutAClusterAndWritesNothing(t *testing.T) {
	r := newHealthRig(t, sim.Config{GPUs: 4})
	r.update(1, func(g *sim.GPU) { g.RemapFailed = true })
	r.update(2, func(g *sim.GPU) { g.RemapPending = true })
	r.ok(r.Machine.Lose(3))
	cards := r.Machine.GPUs()

	table := r.MustRun("inspect")
	r.wantRow(table, "gpu-0", cards[0].Name, cards[0].UUID, cards[0].PCI, api.HealthHealthy)
	r.wantRow(table, "gpu-1", api.HealthUnhealthy, "could not be remapped", "serviced")
	r.wantRow(table, "gpu-2", api.HealthDegraded, "waiting to be remapped")
	r.wantRow(table, cards[3].PCI, api.HealthUnhealthy, "lost")
	r.wantFailure([]string{"inspect", "-o", "xml"}, "xml", "json", "yaml")

	if n := r.Proxy.Count(harness.All); n != 0 {
		t.Errorf("inspect made %d API requests", n)
	}
	if _, err := os.Stat(r.StateDir()); !os.IsNotExist(err) {
		t.Errorf("inspect made the state directory (%v)", err)
	}
	r.waitNVMLClosed()
}

func TestInspectBesideARunningPluginPrintsItsSlices(t *testing.T) {
	// Only the running plugin has seen this fault.
	r := startHealthRig(t, sim.Config{Driver: driverBefore565})
	r.ok(r.Machine.Emit(0, sim.XID{Code: 95, NoLog: true}))
	r.WaitFenced("gpu-0")
	r.wantRow(r.MustRun("inspect"), "gpu-0", api.HealthUnhealthy, "XID 95")

	for format, decode := range map[string]func([]byte, *resourceapi.ResourceSliceList) error{
		"json": func(text []byte, list *resourceapi.ResourceSliceList) error { return json.Unmarshal(text, list) },
		"yaml": func(text []byte, list *resourceapi.ResourceSliceList) error { return yaml.UnmarshalStrict(text, list) },
	} {
		var list resourceapi.ResourceSliceList
		r.ok(decode([]byte(r.MustRun("inspect", "-o", format)), &list))
		if list.APIVersion != "v1" || list.Kind != "List" || len(list.Items) != 1 || list.Items[0].Kind != "ResourceSlice" {
			t.Fatalf("-o %s printed %+v, want a v1 List of one ResourceSlice", format, list)
		}
		if diff := cmp.Diff(r.Pool()[0].Spec, list.Items[0].Spec, cmpopts.IgnoreFields(resourceapi.ResourcePool{}, "Generation")); diff != "" {
			t.Errorf("-o %s (-stored +printed):\n%s", format, diff)
		}
		_, err := r.Client.ResourceV1().ResourceSlices().Create(t.Context(), &list.Items[0], metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		r.ok(err)
	}
	r.wantFenced("gpu-0", "XID 95")
	r.wantUntouched("gpu-1")
}

func TestInspectShowsTheOtherGPUsWhileOneHangs(t *testing.T) {
	r := newHealthRig(t, sim.Config{})
	r.ok(r.Machine.Hang(0))
	table := r.MustRun("inspect")
	r.wantRow(table, r.Machine.GPUs()[0].PCI, api.HealthUnknown)
	r.wantRow(table, "gpu-1", api.HealthHealthy)
}

func TestInspectWithoutADriverFailsAndSaysWhy(t *testing.T) {
	r := newHealthRig(t, sim.Config{NoDriver: true})
	for _, format := range []string{"table", "json"} {
		r.wantFailure([]string{"inspect", "-o", format}, "libnvidia-ml.so.1 not found", r.Machine.Root())
	}
}
