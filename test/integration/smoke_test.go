package integration

import (
	"errors"
	"io/fs"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/harness"
	"github.com/gpuward/gpuward/test/sim"
)

func TestGPUIsPublishedScheduledPreparedAndUnprepared(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{Profile: "h100x8"})
	plugin := node.Start()

	gpus := []string{"gpu-0", "gpu-1", "gpu-2", "gpu-3", "gpu-4", "gpu-5", "gpu-6", "gpu-7"}
	node.WaitHealth(api.HealthHealthy, gpus...)
	if offered := node.Pool().Offered(); !slices.Equal(offered, gpus) {
		t.Fatalf("the slices offer %v, want %v", offered, gpus)
	}

	claim := node.Schedule(harness.ClaimOptions{})
	gpu := harness.Allocated(claim)[0]
	devices := node.MustPrepare(claim)
	wantID := "k8s.gpu.nvidia.com/claim=" + string(claim.UID) + "-" + gpu
	if len(devices) != 1 || devices[0].DeviceName != gpu || !slices.Contains(devices[0].CdiDeviceIds, wantID) {
		t.Fatalf("Prepare returned %v, want %s with the CDI ID %s", devices, gpu, wantID)
	}
	spec, err := os.ReadFile(node.CDIFile(claim))
	if err != nil {
		t.Fatal(err)
	}
	for _, other := range gpus {
		deviceNode := "/dev/nvidia" + strings.TrimPrefix(other, "gpu-")
		if got, want := strings.Contains(string(spec), deviceNode), other == gpu; got != want {
			t.Errorf("the CDI spec for %s names %s: %t, want %t", gpu, deviceNode, got, want)
		}
	}
	if _, err := os.Stat(node.RecordFile(claim)); err != nil {
		t.Errorf("the prepared claim has no record: %v", err)
	}
	node.WatchHealth().Wait(harness.StreamHealthy, gpu)

	node.MustUnprepare(claim)
	for _, file := range []string{node.CDIFile(claim), node.RecordFile(claim)} {
		if _, err := os.Stat(file); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("after Unprepare, %s is still there (%v)", file, err)
		}
	}
	if code, _ := plugin.Stop(); code != 0 {
		t.Errorf("on SIGTERM the plugin exited with %d", code)
	}
}
