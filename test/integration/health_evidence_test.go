package integration

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/harness"
	"github.com/gpuward/gpuward/test/sim"
)

func mustInject(t *testing.T, node *harness.Node, faults ...sim.Fault) (release func()) {
	t.Helper()
	var releases []func()
	for _, fault := range faults {
		release, err := node.Machine.Inject(fault)
		noError(t, err)
		releases = append(releases, release)
	}
	return func() {
		for _, release := range releases {
			release()
		}
	}
}

// awaitProbes returns once the node's two GPUs have had several more probes.
func awaitProbes(t *testing.T, node *harness.Node, count int) {
	t.Helper()
	const call = "nvmlDeviceGetRemappedRows"
	target := node.Machine.Calls(call) + 2*count
	harness.Eventually(t, "the GPUs were probed again", func() bool { return node.Machine.Calls(call) >= target })
}

func TestAGPUThatAnswersOnlyForItsIdentityIsNotRepaired(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2})
	plugin := node.Start()
	noError(t, node.Machine.Lose(1))
	node.WaitFenced("gpu-1")
	plugin.Kill()

	var faults []sim.Fault
	for _, query := range []string{
		"FieldValues", "RemappedRows", "RetiredPagesPendingStatus", "SramEccErrorStatus", "GpuFabricInfo", "GpuFabricInfoV",
		"CurrentClocksEventReasons", "CurrentClocksThrottleReasons", "ComputeRunningProcesses",
	} {
		faults = append(faults, sim.Fault{Function: "nvmlDeviceGet" + query, GPUs: []int{1}, Return: nvml.ERROR_UNKNOWN})
	}
	release := mustInject(t, node, faults...)
	noError(t, node.Machine.Restore(1))
	record := node.Record()
	node.Start()
	awaitProbes(t, node, 6)
	record.NeverOffered("gpu-1")
	release()
	node.WaitOffered("gpu-1")
}

func TestAGPUThatDemandedAResetReturnsWhenItAnswers(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2, Driver: driverBefore565})
	plugin := node.Start()
	release := mustInject(t, node, sim.Fault{Function: "nvmlDeviceGetRemappedRows", GPUs: []int{1}, Return: nvml.ERROR_RESET_REQUIRED})
	noError(t, node.Machine.Emit(1, sim.XID{Code: 120, NoLog: true}))
	plugin.WaitLog("XID 120")
	awaitProbes(t, node, 3)
	node.WaitFenced("gpu-1")
	release()
	node.WaitOffered("gpu-1")
}

func TestAGPUThatIsLostOnlyToHealthQueriesDoesNotRestartTheWorker(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2})
	plugin := node.Start()
	mustInject(t, node, sim.Fault{Function: "nvmlDeviceGetRemappedRows", GPUs: []int{1}, Return: nvml.ERROR_GPU_IS_LOST})
	node.WaitFenced("gpu-1")
	sessions := node.Machine.Calls("nvmlInit")
	harness.Eventually(t, "two scouts have looked", func() bool { return node.Machine.Calls("nvmlInit") >= sessions+2 })
	if restarts, _ := plugin.Metric("gpuward_worker_restarts_total"); restarts != 0 {
		t.Errorf("the worker was restarted %v times", restarts)
	}
}

func TestAFailedQueryCostsNoAttributeOrMIGDeviceForLong(t *testing.T) {
	t.Parallel()
	const mig = "gpu-0-mig-1g5gb-19-0"
	node, _ := migNode(t, suite.NewNode, sim.Partition{Profile: "1g.5gb"})
	release := mustInject(t, node, sim.Fault{Function: "nvmlDeviceGetArchitecture", Return: nvml.ERROR_UNKNOWN})
	node.Start()
	node.WaitOffered(mig, "gpu-1")
	release()
	harness.Eventually(t, "the attribute is published", func() bool {
		return node.Pool().Devices()["gpu-1"].Attributes[api.AttributeArchitecture].StringValue != nil
	})

	record := node.Record()
	mustInject(t, node, sim.Fault{Function: "nvmlDeviceGetMigDeviceHandleByIndex", Return: nvml.ERROR_UNKNOWN})
	awaitProbes(t, node, 4)
	node.MustPrepare(node.Claim(mig))
	record.NeverFenced(mig)
}

func TestADeletedHealthFileForgetsNoFence(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2, Driver: driverBefore565})
	file := filepath.Join(node.StateDir(), "health.json")
	plugin := node.Start()
	noError(t, node.Machine.XID(0, 48))
	node.WaitFenced("gpu-0")
	noError(t, os.Remove(file))
	harness.Eventually(t, "both state files exist", func() bool {
		_, errHealth := os.Stat(file)
		_, errNames := os.Stat(filepath.Join(node.StateDir(), "names.json"))
		return errHealth == nil && errNames == nil
	})

	plugin.Kill()
	noError(t, os.Remove(file))
	node.Start()
	node.MustRefuse(node.Claim("gpu-0"), "XID 48")
}

func TestARestartWhileNVMLFailsLeavesTheSlicesAlone(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2})
	node.Start().Kill()
	record := node.Record()
	mustInject(t, node, sim.Fault{Function: "nvmlInit", Return: nvml.ERROR_UNKNOWN, Times: 8})
	node.Start("--driver-grace-period=10m")
	node.WaitOffered("gpu-0", "gpu-1")
	record.NeverFenced("gpu-0", "gpu-1")
}

func TestCardsKeepTheirNamesAtNewAddressesAndARemovedOneCanBeForgotten(t *testing.T) {
	t.Parallel()
	node := suite.NewNode(t, sim.Config{GPUs: 2})
	node.Start().Kill()
	noError(t, node.Machine.RebootWith(func(slot int, g *sim.GPU) { g.PCI, g.Minor = []string{"0000:c1:00.0", "0000:d1:00.0"}[slot], 1-slot }))
	plugin := node.Start()
	waitOfferedExactly(t, node, "gpu-0", "gpu-1")
	if got, want := *node.Pool().Devices()["gpu-0"].Attributes[api.AttributeUUID].StringValue, node.Machine.GPUs()[0].UUID; got != want {
		t.Errorf("gpu-0 is %s, want %s", got, want)
	}
	unhealthy := func(want float64) func() bool {
		return func() bool { n, _ := plugin.Metric("gpuward_gpu_health", "health=Unhealthy"); return n == want }
	}
	harness.Eventually(t, "no slot is left behind as missing", unhealthy(0))

	if result := node.Run("maintenance", "forget", "gpu-1"); result.ExitCode == 0 {
		t.Error("a GPU that is there was forgotten")
	}
	noError(t, node.Machine.Remove(1))
	harness.Eventually(t, "the GPU can be forgotten", func() bool {
		result := node.Run("maintenance", "forget", "gpu-1")
		return result.ExitCode == 0 && strings.HasPrefix(result.Stdout, "Forgotten")
	})
	harness.Eventually(t, "nothing is reported missing", unhealthy(0))
	waitOfferedExactly(t, node, "gpu-0")
}
