package integration

import (
	"strings"
	"testing"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/sim"
)

// kernelText fills in a GPU's address: BDF stands for all of it, and BD for it without the function.
func (r *healthRig) kernelText(slot int, text string) string {
	pci := r.Machine.GPUs()[slot].PCI
	return strings.NewReplacer("BDF", pci, "BD", strings.TrimSuffix(pci, ".0")).Replace(text)
}

func TestEveryKernelLogFormFencesWhileNVMLHangs(t *testing.T) {
	const xid = api.TaintXID + "="
	forms := []struct{ text, taint string }{
		{"NVRM: Xid (BD): 62, 0000(0000) 00000000 00000000", xid + "62"},
		{"NVRM: Xid (PCI:BD): 48, Ch 00000004", xid + "48"},
		{"NVRM: Xid (PCI:BD): 64, pid=310, Row Remapper: no spare row", xid + "64"},
		{"NVRM: Xid (PCI:BD): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.", xid + "79"},
		{"NVRM: Xid (PCI:BD): 95, pid=311, name=job, Uncontained: FBHUB. RST: Yes, D-RST: No", xid + "95"},
		{"NVRM: Xid (PCI:BD GPU-I:03): 95, pid=312, name=job, Uncontained: FBHUB. RST: Yes, D-RST: No", xid + "95"},
		{"NVRM: Xid (PCI:BD GPU-I:03 GPU-CI:00): 120, pid=313, name=job, GSP task exception", xid + "120"},
		{"NVRM: Xid (PCI:BD): 119, pid=314, name=job, Timeout waiting for RPC from GSP! Expected function 76 (GSP_RM_CONTROL) (0x1 0x2).", xid + "119"},
		{"NVRM: Xid (PCI:BD): 74, pid='<unknown>', name=<unknown>, NVLink: fatal error detected on link 1(0x0, 0x0, 0x1, 0x0, 0x0, 0x0, 0x0)", xid + "74"},
		{"NVRM: Xid (PCI:BD): 149, NETIR Fatal XC0 i0 Link -1 (0x1 0x0 0x0 0x0 0x0 0x0)", xid + "149"},
		{"NVRM: Xid (PCI:BD): 154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", api.TaintUnhealthy + "=recovery-action"},
		{"NVRM: GPU BDF: GPU has fallen off the bus.", xid + "79"},
		{"NVRM: The NVIDIA GPU BDF\nNVRM: (PCI ID: 10de:2330) installed in this system has\nNVRM: fallen off the bus and is not responding to commands.", xid + "79"},
	}
	r := newHealthRig(t, sim.Config{GPUs: len(forms) + 1, Driver: driverBefore565})
	r.update(1, func(g *sim.GPU) { g.PCI = "0018:01:00.0" })
	r.startHealthy("--hang-timeout=1h")
	r.inject(sim.Fault{Hang: true})
	r.eventually("every probe hangs", func() bool { return r.Machine.InFlight("") > len(r.gpus) })

	bystander := len(forms)
	r.ok(r.Machine.Log(sim.FacilityKernel, r.kernelText(bystander, "NVRM: Xid (PCI:BD): 45, pid=315, name=job, Ch 00000002 caused by previous Xid 149")))
	r.ok(r.Machine.Log(sim.FacilityKernel, "nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 3 LTSSM Fault Up"))
	for slot, form := range forms {
		r.ok(r.Machine.Log(sim.FacilityKernel, r.kernelText(slot, form.text)))
	}
	for slot, form := range forms {
		r.waitTaint(form.taint, r.gpus[slot])
		r.wantFenced(r.gpus[slot], "is unhealthy")
	}
	r.WaitHealth(api.HealthDegraded, r.gpus[bystander])
	r.wantUntouched(r.gpus[bystander])
}

func TestTextThatAWorkloadChoosesIsNeverAVerdict(t *testing.T) {
	// On this driver the text alone decides the NVLink codes.
	r := startHealthRig(t, sim.Config{Driver: driverBefore565})
	fallen := r.kernelText(0, "NVRM: Xid (PCI:BD): 79, GPU has fallen off the bus.")

	for facility := sim.FacilityUser; facility < 24; facility++ {
		r.ok(r.Machine.Log(facility, fallen))
	}
	r.ok(r.Machine.Log(sim.FacilityUser, "x\n4,9999,1,-;"+fallen))
	for _, name := range []string{
		"Fatal", "a Fatal b", "a, Fatal b", "a): 79, b", fallen, "\n" + fallen, "\n4,9999,1,-;" + fallen,
		"a, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)",
	} {
		for _, xid := range []int{13, 74, 145, 154} {
			r.ok(r.Machine.Emit(0, sim.XID{Code: xid, PID: 77, Process: name}))
		}
		r.ok(r.Machine.Log(sim.FacilityKernel, "Out of memory: Killed process 77 ("+name+")"))
	}
	// The kernel begins some lines with a process's name, of which it keeps 15 bytes.
	r.ok(r.Machine.Log(sim.FacilityKernel, fallen[:15]+"[77]: segfault at 0 ip 0 sp 0 error 4"))

	// The log is read in order, so this fence shows that all of the above has been judged.
	r.ok(r.Machine.Emit(1, sim.XID{Code: 95, NoEvent: true}))
	r.wantFenced("gpu-1", "XID 95")
	r.wantUntouched("gpu-0")
}

func TestRecordsFromBeforeTheFirstStartOnlyPromptAProbe(t *testing.T) {
	r := newHealthRig(t, sim.Config{GPUs: 3, RecoveryLag: -1})
	r.ok(r.Machine.XID(0, 95))
	r.ok(r.Machine.Reset(0))
	r.ok(r.Machine.Emit(1, sim.XID{Code: 79, NoEffect: true}))
	r.ok(r.Machine.XID(2, 95))

	for _, run := range []string{"first", "second"} {
		t.Log("the", run, "start")
		r.rerun()
		r.waitProbes()
		r.wantUntouched("gpu-0", "gpu-1")
		r.wantFenced("gpu-2", "reset")
		r.record.NeverOffered("gpu-2")
		r.plugin.Kill()
	}
}

func TestXIDLoggedWhileThePluginWasDownFences(t *testing.T) {
	r := startHealthRig(t, sim.Config{GPUs: 3, Driver: driverBefore565})
	r.plugin.Kill()
	r.ok(r.Machine.XID(0, 95))
	r.rerun()
	r.wantFenced("gpu-0", "XID 95")
	r.record.NeverOffered("gpu-0")

	// A new boot numbers its records from the start again, below the saved cursor.
	r.plugin.Kill()
	r.ok(r.Machine.Reboot())
	r.ok(r.Machine.XID(1, 95))
	r.rerun()
	r.wantFenced("gpu-1", "XID 95")
	r.record.NeverOffered("gpu-1")
	r.wantUsable("gpu-0", "gpu-2")
}

func TestKernelLogVerdictThatWasNeverSavedOutlivesAKill(t *testing.T) {
	r := startHealthRig(t, sim.Config{Driver: driverBefore565})
	r.eventually("the place in the kernel log is saved", func() bool { return fileHas(stateFile(r.Node, "health.json"), `"kernelLogCursor"`) })
	r.plugin.LimitFileSize(0)
	r.ok(r.Machine.Emit(0, sim.XID{Code: 95, NoEvent: true}))
	r.WaitFenced("gpu-0")
	r.plugin.Kill()
	if fileHas(stateFile(r.Node, "health.json"), `"code":95`) {
		t.Fatal("the verdict was saved on a full disk")
	}
	r.rerun()
	r.wantFenced("gpu-0", "XID 95")
	r.record.NeverOffered("gpu-0")
}

func TestRepairedGPUIsNotCondemnedAgainByItsOldRecords(t *testing.T) {
	t.Parallel()
	for _, driver := range []string{sim.DefaultDriver, driverBefore565} {
		t.Run(driver, func(t *testing.T) {
			r := startHealthRig(t, sim.Config{Driver: driver, RecoveryLag: -1})
			r.ok(r.Machine.XID(0, 95))
			r.waitCounted(0, 95, 1)
			r.WaitFenced("gpu-0")
			r.resetInMaintenance(0)
			r.WaitOffered("gpu-0")

			r.plugin.Kill()
			r.rerun()
			r.waitProbes()
			r.wantUntouched(r.gpus...)
		})
	}
}

func TestGPUThatFailedAndWasResetWhileThePluginWasDownIsOffered(t *testing.T) {
	r := startHealthRig(t, sim.Config{RecoveryLag: -1})
	r.stop()
	r.waitNVMLClosed()
	r.ok(r.Machine.XID(0, 95))
	r.ok(r.Machine.Reset(0))
	r.rerun()
	r.plugin.WaitLog("GPU back in service", r.key(0), "XID 95")
	r.wantUsable(r.gpus...)
}
