package sim_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/NVIDIA/nvidia-container-toolkit/pkg/nvcdi"

	"github.com/gpuward/gpuward/test/sim"
)

func TestProfilesDescribeTheirGPUs(t *testing.T) {
	for _, c := range []struct {
		config       sim.Config
		count        int
		name, lastAt string
		architecture nvml.DeviceArchitecture
		capability   [2]int
		memoryMiB    uint64
	}{
		{sim.Config{Profile: "h100x8"}, 8, "NVIDIA H100 80GB HBM3", "00000000:8A:00.0", nvml.DEVICE_ARCH_HOPPER, [2]int{9, 0}, 81559},
		{sim.Config{Profile: "t4x1"}, 1, "Tesla T4", "00000000:1A:00.0", nvml.DEVICE_ARCH_TURING, [2]int{7, 5}, 15360},
		{sim.Config{Profile: "gb10"}, 1, "NVIDIA GB10", "0000000F:1A:00.0", nvml.DEVICE_ARCH_BLACKWELL, [2]int{12, 1}, 0},
		{sim.Config{Profile: "a100x8", GPUs: 80}, 80, "NVIDIA A100-SXM4-40GB", "00000005:AA:00.0", nvml.DEVICE_ARCH_AMPERE, [2]int{8, 0}, 40960},
	} {
		t.Run(c.config.Profile, func(t *testing.T) {
			onNode(t, c.config, func(n node) {
				got(n.lib.SystemGetDriverVersion()).is(t, sim.DefaultDriver)
				got(n.lib.SystemGetCudaDriverVersion()).is(t, 13000)
				got(n.lib.DeviceGetCount()).is(t, c.count)
				got(n.lib.DeviceGetHandleByIndex(c.count)).fails(t, nvml.ERROR_INVALID_ARGUMENT)

				last, want := c.count-1, n.GPUs()[c.count-1]
				gpu := got(n.lib.DeviceGetHandleByPciBusId(c.lastAt)).ok(t)
				got(gpu.GetIndex()).is(t, last)
				got(gpu.GetUUID()).is(t, want.UUID)
				got(got(n.lib.DeviceGetHandleByUUID(want.UUID)).ok(t).GetMinorNumber()).is(t, last)
				got(gpu.GetName()).is(t, c.name)
				got(gpu.GetArchitecture()).is(t, c.architecture)
				major, minor, ret := gpu.GetCudaComputeCapability()
				got([2]int{major, minor}, ret).is(t, c.capability)
				for i, char := range got(gpu.GetPciInfo()).ok(t).BusId {
					equal(t, byte(char), (c.lastAt + strings.Repeat("\x00", 16))[i])
				}
				if memory := got(gpu.GetMemoryInfo()); c.memoryMiB == 0 {
					memory.fails(t, nvml.ERROR_NOT_SUPPORTED)
					equal(t, got(gpu.GetAddressingMode()).ok(t).Value, uint32(nvml.DEVICE_ADDRESSING_MODE_ATS))
				} else {
					equal(t, memory.ok(t).Total>>20, c.memoryMiB)
					equal(t, got(gpu.GetMemoryInfo_v2()).ok(t).Total>>20, c.memoryMiB)
				}
				equal(t, read(t, n.Machine, "sys/bus/pci/devices/"+want.PCI+"/vendor"), "0x10de\n")
			})
		})
	}
}

func TestContainerToolkitFindsTheDriver(t *testing.T) {
	onNode(t, sim.Config{}, func(n node) {
		cdi, err := nvcdi.New(nvcdi.WithNvmlLib(n.lib), nvcdi.WithMode(nvcdi.ModeNvml), nvcdi.WithDriverRoot(n.Root()),
			nvcdi.WithFeatureFlags(nvcdi.FeatureDisableNvsandboxUtils))
		must(t, err)
		edits, err := cdi.GetCommonEdits()
		must(t, err)
		devices, err := cdi.GetDeviceSpecsByID(n.GPUs()[3].UUID)
		must(t, err)
		var found []string
		for _, mount := range edits.Mounts {
			found = append(found, mount.ContainerPath)
		}
		for _, device := range append(edits.DeviceNodes, devices[0].ContainerEdits.DeviceNodes...) {
			found = append(found, device.Path)
		}
		for _, path := range []string{
			"/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia3", "/dev/nvidiactl", "/usr/bin/nvidia-smi",
			"/usr/lib64/libcuda.so." + sim.DefaultDriver, "/usr/lib64/libnvidia-ml.so." + sim.DefaultDriver,
		} {
			if !slices.Contains(found, path) {
				t.Errorf("%s is not among %q", path, found)
			}
		}
	})
}

func TestLibraryFindsItsMachineUnderAnotherAndLongerPath(t *testing.T) {
	m := start(t, sim.Config{Layout: "gke"})
	moved := filepath.Join(t.TempDir(), strings.Repeat("long", 40))
	must(t, os.Rename(filepath.Join(m.Root(), "home/kubernetes/bin/nvidia"), moved))
	cmd := client(t, filepath.Join(moved, "lib64/libnvidia-ml.so.1"))
	must(t, cmd.Start())
	eventually(t, "the client waits", func() bool { return m.InFlight("nvmlEventSetWait") == 1 })
	equal(t, m.Sessions(), 1)

	must(t, cmd.Process.Kill())
	refused(t, cmd.Wait(), "killed")
	eventually(t, "its death ends its session and call", func() bool { return m.Sessions() == 0 && m.InFlight("") == 0 })
}

func TestStartRefusesBadInput(t *testing.T) {
	foreign := t.TempDir()
	must(t, os.Mkdir(filepath.Join(foreign, "usr"), 0o755))
	for _, c := range []struct {
		root   string
		config sim.Config
		reason string
	}{
		{foreign, sim.Config{}, "did not make"},
		{start(t, sim.Config{}).Root(), sim.Config{}, "another simulator"},
		{t.TempDir(), sim.Config{Profile: "h100"}, "h100x8"},
		{t.TempDir(), sim.Config{Layout: "wsl"}, "talos"},
		{t.TempDir(), sim.Config{GPUs: -1}, "1 to 254"},
		{t.TempDir(), sim.Config{Driver: `1"`}, "is not like"},
		{t.TempDir(), sim.Config{MissingSymbols: []string{"nvmlFoo"}}, "nvmlFoo"},
	} {
		_, err := sim.Start(c.root, c.config)
		refused(t, err, c.reason)
	}
	t.Setenv("CC", "no-such-compiler")
	_, err := sim.Start(t.TempDir(), sim.Config{})
	refused(t, err, "needs a C compiler")
}

func TestRemovedGPUGivesUpItsIndexUntilRestored(t *testing.T) {
	for name, remove := range map[string]func(*sim.Machine, int) error{
		"removed": (*sim.Machine).Remove, "vfio": (*sim.Machine).BindVFIO,
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, sim.Config{}, func(n node) {
				gpu, sysfs := n.gpu(1), "sys/bus/pci/devices/"+n.GPUs()[1].PCI
				must(t, remove(n.Machine, 1))
				got(gpu.GetUUID()).fails(t, nvml.ERROR_GPU_IS_LOST)
				got(n.lib.DeviceGetCount()).is(t, 7)
				got(n.gpu(1).GetMinorNumber()).is(t, 2)
				equal(t, exists(n.Machine, "dev/nvidia1"), false)
				driver, _ := os.Readlink(filepath.Join(n.Root(), sysfs, "driver"))
				equal(t, exists(n.Machine, sysfs), name == "vfio")
				equal(t, filepath.Base(driver) == "vfio-pci", name == "vfio")

				must(t, n.Restore(1))
				got(gpu.GetIndex()).is(t, 1)
				equal(t, exists(n.Machine, sysfs+"/driver") && exists(n.Machine, "dev/nvidia1"), true)
			})
		})
	}
}

func TestSessionCanKeepTheGPUsThatItSawAtInit(t *testing.T) {
	onNode(t, sim.Config{EnumerateAtInit: true}, func(n node) {
		must(t, n.Remove(0))
		got(n.lib.DeviceGetCount()).is(t, 8)
		got(n.lib.DeviceGetHandleByIndex(0)).fails(t, nvml.ERROR_GPU_IS_LOST)
		equal(t, [2]nvml.Return{n.lib.Shutdown(), n.lib.Init()}, [2]nvml.Return{})
		got(n.lib.DeviceGetCount()).is(t, 7)
	})
}

func TestNewCardHasANewIdentityAndNoFaults(t *testing.T) {
	onNode(t, sim.Config{RecoveryLag: -1}, func(n node) {
		old, was := n.gpu(2), n.GPUs()[2]
		must(t, n.XID(2, 64))
		must(t, n.Replace(2))
		got(old.GetUUID()).fails(t, nvml.ERROR_GPU_IS_LOST)
		equal(t, got(got(n.lib.DeviceGetHandleByPciBusId(was.PCI)).ok(t).GetUUID()).ok(t) == was.UUID, false)
		n.recoveryAction(2).is(t, nvml.GPU_RECOVERY_ACTION_NONE)
	})
}

func TestFilesFollowTheMachine(t *testing.T) {
	m := start(t, sim.Config{Layout: "talos", NoDriver: true, NoDeviceNodes: true, NoKernelLog: true, NoSMI: true})
	for _, step := range []struct {
		path   string
		change func() error
	}{
		{"usr/local/glibc/usr/lib/libcuda.so.1", func() error { return m.InstallDriver("570.86.15") }},
		{"dev/nvidia7", func() error { return m.SetDeviceNodes(true) }},
		{"dev/kmsg", func() error { return m.SetKernelLog(true) }},
		{"sys/devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00", func() error {
			return m.Update(0, func(g *sim.GPU) { g.VMBus, g.NUMANode = true, -1 })
		}},
	} {
		before := exists(m, step.path)
		must(t, step.change())
		if after := exists(m, step.path); before || !after {
			t.Errorf("%s exists: %t before and %t after", step.path, before, after)
		}
	}
	equal(t, read(t, m, "sys/bus/pci/devices/0000:1a:00.0/numa_node"), "-1\n")
	equal(t, exists(m, "usr/local/bin/nvidia-smi"), false)
}

func TestOldDriverLacksTheNewerFeatures(t *testing.T) {
	config := sim.Config{Driver: "470.256.02", RecoveryLag: -1, MissingSymbols: []string{"nvmlDeviceGetRetiredPages"}}
	onNode(t, config, func(n node) {
		for symbol, want := range map[string]bool{
			"nvmlDeviceGetRemappedRows": true, "nvmlDeviceGetRetiredPages_v2": false,
			"nvmlDeviceGetGpuFabricInfo": false, "nvmlDeviceGetSramEccErrorStatus": false,
		} {
			equal(t, n.lib.Extensions().LookupSymbol(symbol) == nil, want)
		}
		got(n.gpu(0).GetComputeRunningProcesses()).is(t, nil)
		equal(t, got(n.gpu(0).GetSupportedEventTypes()).ok(t)&nvml.EventTypeGpuRecoveryAction, 0)
		must(t, n.XID(0, 120))
		n.recoveryAction(0).fails(t, nvml.ERROR_NOT_SUPPORTED)
		equal(t, n.lib.Shutdown(), nvml.SUCCESS)
		must(t, n.Reset(0))
		equal(t, kernelLog(t, n.Machine)[1:],
			[]string{"4,1;NVRM: Xid (PCI:0000:1a:00): 120, pid='<unknown>', name=<unknown>, Ch 00000010"})
	})
}

func TestOnlyANewProcessFollowsADriverUpgrade(t *testing.T) {
	onNode(t, sim.Config{Driver: "570.86.15"}, func(n node) {
		must(t, n.InstallDriver(sim.DefaultDriver))
		equal(t, exists(n.Machine, "usr/lib64/libcuda.so.570.86.15"), false)
		got(n.lib.DeviceGetCount()).fails(t, nvml.ERROR_LIB_RM_VERSION_MISMATCH)
		output, err := client(t, n.Library()).Output()
		must(t, err)
		equal(t, string(output), "Driver/library version mismatch\n")

		must(t, n.LoadDriver())
		equal(t, n.lib.Shutdown(), nvml.SUCCESS)
		equal(t, n.lib.Init(), nvml.ERROR_LIB_RM_VERSION_MISMATCH)
		must(t, client(t, n.Library()).Start())
		eventually(t, "a new process has a session", func() bool { return n.Sessions() == 1 })
	})
}

func TestResetAndUnloadWaitForEveryClient(t *testing.T) {
	for name, repair := range map[string]func(node) error{
		"reset": func(n node) error { return n.Reset(0) }, "unload": func(n node) error { return n.UnloadDriver() },
	} {
		t.Run(name, func(t *testing.T) {
			onNode(t, sim.Config{RecoveryLag: -1}, func(n node) {
				must(t, n.XID(0, 95))
				equal(t, n.lib.InitWithFlags(0), nvml.SUCCESS)
				for range 2 {
					refused(t, repair(n), "in use by another client")
					equal(t, n.lib.Shutdown(), nvml.SUCCESS)
				}
				must(t, n.Update(0, func(g *sim.GPU) { g.Processes = []sim.Process{{PID: 7}} }))
				refused(t, repair(n), "process 7")
				must(t, n.Update(0, func(g *sim.GPU) { g.Processes = nil }))
				must(t, repair(n))
				if name == "unload" {
					equal(t, n.lib.Init(), nvml.ERROR_DRIVER_NOT_LOADED)
					must(t, n.LoadDriver())
				}
				equal(t, n.lib.Init(), nvml.SUCCESS)
				n.recoveryAction(0).is(t, nvml.GPU_RECOVERY_ACTION_NONE)
				got(n.gpu(0).GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.VOLATILE_ECC)).is(t, 0)
				got(n.gpu(0).GetTotalEccErrors(nvml.MEMORY_ERROR_TYPE_UNCORRECTED, nvml.AGGREGATE_ECC)).is(t, 1)
			})
		})
	}
}

func TestRebootRepairsAllButLastingFaults(t *testing.T) {
	onNode(t, sim.Config{RecoveryLag: -1}, func(n node) {
		const bootID = "proc/sys/kernel/random/boot_id"
		before := read(t, n.Machine, bootID)
		must(t, n.XID(0, 79))
		must(t, n.XID(1, 64))
		must(t, n.Hang(1))
		must(t, n.RebootWith(func(slot int, g *sim.GPU) { g.Minor = 7 - slot }))

		equal(t, read(t, n.Machine, bootID) == before, false)
		must(t, n.Log(sim.FacilityUser, "two\nlines"))
		equal(t, kernelLog(t, n.Machine), []string{`12,0;two\x0alines`})
		got(n.lib.DeviceGetCount()).fails(t, nvml.ERROR_UNINITIALIZED)
		equal(t, n.lib.Init(), nvml.SUCCESS)
		got(n.gpu(0).GetMinorNumber()).is(t, 7)
		n.recoveryAction(0).is(t, nvml.GPU_RECOVERY_ACTION_NONE)
		_, _, _, failed, ret := n.gpu(1).GetRemappedRows()
		got(failed, ret).is(t, true)
	})
}
