package integration

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/test/harness"
	"github.com/gpuward/gpuward/test/sim"
)

const (
	// driverBefore565 reports no recovery action, so a reset leaves no trace.
	driverBefore565 = "550.163.01"
	// noGraceExpiry is for tests that break NVML without meaning the driver to be taken for gone.
	noGraceExpiry = "--driver-grace-period=1h"
	// shortHangTimeout is as short as an overloaded machine allows.
	shortHangTimeout = 6 * time.Second
	// withoutNVMLLimit bounds what must not wait for NVML. It is well below the default hang timeout.
	withoutNVMLLimit = 15 * time.Second
)

// healthRig is a node whose GPU in slot N is the device gpu-N.
type healthRig struct {
	*harness.Node
	t      *testing.T
	gpus   []string
	plugin *harness.Plugin
	// record has the slices since all GPUs were first healthy, or since the test replaced it.
	record *harness.Recorder
}

// newHealthRig makes the test parallel, and gives it a node with two GPUs unless config says otherwise.
func newHealthRig(t *testing.T, config sim.Config) *healthRig {
	t.Helper()
	t.Parallel()
	config.GPUs = cmp.Or(config.GPUs, 2)
	r := &healthRig{Node: suite.NewNode(t, config), t: t}
	for slot := range config.GPUs {
		r.gpus = append(r.gpus, fmt.Sprint("gpu-", slot))
	}
	r.record = r.Record()
	return r
}

// startHealthRig is newHealthRig with a running plugin that finds every GPU healthy.
func startHealthRig(t *testing.T, config sim.Config, flags ...string) *healthRig {
	t.Helper()
	r := newHealthRig(t, config)
	r.startHealthy(flags...)
	return r
}

func (r *healthRig) start(flags ...string) {
	r.t.Helper()
	r.plugin = r.Start(flags...)
}

func (r *healthRig) startHealthy(flags ...string) {
	r.t.Helper()
	r.start(flags...)
	r.WaitHealth(api.HealthHealthy, r.gpus...)
	r.record = r.Record()
}

// stop checks that SIGTERM ends the plugin cleanly.
func (r *healthRig) stop() {
	r.t.Helper()
	if code, took := r.plugin.Stop(); code != 0 || took > withoutNVMLLimit {
		r.t.Fatalf("on SIGTERM the plugin exited with %d after %v", code, took)
	}
}

// rerun starts a plugin in place of one that has ended. The old slices go first, so that they
// cannot pass for the new plugin's.
func (r *healthRig) rerun(flags ...string) {
	r.t.Helper()
	r.DeleteSlices()
	r.record = r.Record()
	r.start(flags...)
}

func (r *healthRig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *healthRig) inject(fault sim.Fault) (release func()) {
	r.t.Helper()
	release, err := r.Machine.Inject(fault)
	r.ok(err)
	return release
}

func (r *healthRig) update(slot int, change func(*sim.GPU)) {
	r.t.Helper()
	r.ok(r.Machine.Update(slot, change))
}

// endRecoveryAction stands for a repair that the driver has made, once it has asked for one.
func (r *healthRig) endRecoveryAction(slot int) {
	r.t.Helper()
	r.eventually("the driver asks for a recovery action", func() bool { return r.Machine.GPUs()[slot].NeedsReset() })
	r.update(slot, func(g *sim.GPU) { g.RecoveryAction = nvml.GPU_RECOVERY_ACTION_NONE })
}

// key is how the log names the GPU.
func (r *healthRig) key(slot int) string { return fmt.Sprintf("device=%q", r.gpus[slot]) }

func (r *healthRig) eventually(description string, condition func() bool) {
	r.t.Helper()
	harness.Eventually(r.t, description, condition)
}

func (r *healthRig) waitCalls(function string, more int) {
	r.t.Helper()
	want := r.Machine.Calls(function) + more
	r.eventually(fmt.Sprintf("%s is called %d more times", function, more), func() bool { return r.Machine.Calls(function) >= want })
}

// waitProbes lets the plugin probe a few times, which gives a wrong verdict its chance. The plugin
// counts the GPUs once in each probe interval, so this goes by its clock and not by ours.
func (r *healthRig) waitProbes() {
	r.t.Helper()
	r.waitCalls("nvmlDeviceGetCount", 3)
	r.waitCalls("nvmlDeviceGetUUID", len(r.gpus))
}

func (r *healthRig) waitListener(slot int) {
	r.t.Helper()
	r.eventually(r.gpus[slot]+" is registered for events", func() bool { return r.Machine.Listeners(slot) > 0 })
}

func (r *healthRig) waitNVMLClosed() {
	r.t.Helper()
	r.eventually("no NVML session is open", func() bool { return r.Machine.Sessions() == 0 })
}

func (r *healthRig) waitMetric(want float64, name string, labels ...string) {
	r.t.Helper()
	r.eventually(fmt.Sprintf("%s%v is %v", name, labels, want), func() bool {
		got, found := r.plugin.Metric(name, labels...)
		return found && got == want
	})
}

// waitCounted waits until both NVML's events and the kernel log have brought that many of an XID.
func (r *healthRig) waitCounted(slot, xid, count int) {
	r.t.Helper()
	for _, source := range []string{"nvml-event", "kernel-log"} {
		r.waitMetric(float64(count), "gpuward_xids_total", "device="+r.gpus[slot], fmt.Sprint("xid=", xid), "source="+source)
	}
}

func (r *healthRig) waitTaint(taint string, devices ...string) {
	r.t.Helper()
	for _, device := range devices {
		r.eventually(device+" has the taint "+taint, func() bool { return slices.Contains(r.Pool().Taints(device), taint) })
	}
}

func (r *healthRig) waitXIDTaint(xid int, devices ...string) {
	r.t.Helper()
	r.waitTaint(fmt.Sprint(api.TaintXID, "=", xid), devices...)
}

// wantFenced waits for the fence in the slices, and checks that Prepare refuses with the texts.
func (r *healthRig) wantFenced(device string, texts ...string) {
	r.t.Helper()
	r.WaitFenced(device)
	r.MustRefuse(r.Claim(device), append(texts, device)...)
}

// wantUsable waits until the devices are offered, and checks that a claim on them prepares.
func (r *healthRig) wantUsable(devices ...string) {
	r.t.Helper()
	r.WaitOffered(devices...)
	claim := r.Claim(devices...)
	r.MustPrepare(claim)
	r.MustUnprepare(claim)
}

// wantUntouched is wantUsable for devices that must not have been fenced at any time.
func (r *healthRig) wantUntouched(devices ...string) {
	r.t.Helper()
	r.wantUsable(devices...)
	r.record.NeverFenced(devices...)
}

func (r *healthRig) wantText(what, text string, parts ...string) {
	r.t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			r.t.Errorf("%s lacks %q:\n%s", what, part, text)
		}
	}
}

// wantFailure checks that a command fails, and says the texts.
func (r *healthRig) wantFailure(args []string, texts ...string) {
	r.t.Helper()
	result := r.Run(args...)
	if result.ExitCode == 0 {
		r.t.Errorf("gpuward %q succeeded:\n%s", args, result.Stdout)
	}
	r.wantText(fmt.Sprintf("the error of gpuward %q", args), result.Stderr, texts...)
}

// wantBounded checks that count rises by no more than limit while during runs.
func (r *healthRig) wantBounded(what string, limit int, count func() int, during func()) {
	r.t.Helper()
	before := count()
	during()
	if rise := count() - before; rise > limit {
		r.t.Errorf("there were %d %s, want at most %d", rise, what, limit)
	}
}

func (r *healthRig) logLines() int { return r.plugin.CountLog() }

// promptly checks that do does not wait for NVML.
func (r *healthRig) promptly(what string, do func()) {
	r.t.Helper()
	start := time.Now()
	do()
	if took := time.Since(start); took > withoutNVMLLimit {
		r.t.Errorf("%s took %v", what, took)
	}
}
