package sim_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/NVIDIA/go-nvml/pkg/nvml"
	"github.com/google/go-cmp/cmp"

	"github.com/gpuward/gpuward/test/sim"
)

const (
	isolatedVariable = "SIM_TEST_ISOLATED"
	clientVariable   = "SIM_TEST_CLIENT"
	patience         = time.Minute
)

// TestMain doubles as an NVML client, which prints the result of nvmlInit and then waits for an event.
func TestMain(m *testing.M) {
	library := os.Getenv(clientVariable)
	if library == "" {
		os.Exit(m.Run())
	}
	lib := nvml.New(nvml.WithLibraryPath(library))
	ret := lib.Init()
	fmt.Println(ret)
	if set, _ := lib.EventSetCreate(); ret == nvml.SUCCESS {
		fmt.Println(set.Wait(uint32(patience.Milliseconds())))
	}
}

func client(t *testing.T, library string) *exec.Cmd {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), os.Args[0])
	cmd.Env = append(os.Environ(), clientVariable+"="+library)
	return cmd
}

// A node is a machine whose library this process has loaded and initialised.
type node struct {
	*sim.Machine
	t   *testing.T
	lib nvml.Interface
}

// onNode runs test in a process of its own, because a process can load only one NVML.
func onNode(t *testing.T, config sim.Config, test func(node)) {
	t.Helper()
	if os.Getenv(isolatedVariable) != "" {
		m := start(t, config)
		lib := nvml.New(nvml.WithLibraryPath(m.Library()))
		equal(t, lib.Init(), nvml.SUCCESS)
		test(node{m, t, lib})
		return
	}
	t.Parallel()
	only := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.timeout=5m", "-test.run="+only)
	cmd.Env = append(os.Environ(), isolatedVariable+"=1", "GORACE=atexit_sleep_ms=0")
	if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Fatalf("%v\n%s", err, output)
	}
}

func start(t *testing.T, config sim.Config) *sim.Machine {
	t.Helper()
	m, err := sim.Start(filepath.Join(t.TempDir(), "a root"), config)
	must(t, err)
	t.Cleanup(func() { must(t, m.Close()) })
	return m
}

func (n node) gpu(index int) nvml.Device {
	n.t.Helper()
	return got(n.lib.DeviceGetHandleByIndex(index)).ok(n.t)
}

func (n node) listen(index int, types uint64) nvml.EventSet {
	n.t.Helper()
	set := got(n.lib.EventSetCreate()).ok(n.t)
	equal(n.t, n.gpu(index).RegisterEvents(types, set), nvml.SUCCESS)
	return set
}

func (n node) recoveryAction(index int) result[nvml.DeviceGpuRecoveryAction] {
	n.t.Helper()
	fields := []nvml.FieldValue{{FieldId: nvml.FI_DEV_GET_GPU_RECOVERY_ACTION}}
	equal(n.t, n.gpu(index).GetFieldValues(fields), nvml.SUCCESS)
	return got(nvml.DeviceGpuRecoveryAction(fields[0].Value[0]), nvml.Return(fields[0].NvmlReturn))
}

func (n node) inject(fault sim.Fault) (release func()) {
	n.t.Helper()
	release, err := n.Inject(fault)
	must(n.t, err)
	return release
}

// A result is what an NVML call returned.
type result[T any] struct {
	value T
	ret   nvml.Return
}

func got[T any](value T, ret nvml.Return) result[T] { return result[T]{value, ret} }

func (r result[T]) ok(t *testing.T) T {
	t.Helper()
	r.fails(t, nvml.SUCCESS)
	return r.value
}

func (r result[T]) is(t *testing.T, want T) {
	t.Helper()
	equal(t, r.ok(t), want)
}

func (r result[T]) fails(t *testing.T, want nvml.Return) {
	t.Helper()
	equal(t, r.ret, want)
}

func equal[T any](t *testing.T, got, want T) {
	t.Helper()
	if diff := cmp.Diff(want, got); diff != "" {
		t.Fatalf("-want +got:\n%s", diff)
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func refused(t *testing.T, err error, reason string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), reason) {
		t.Fatalf("got error %v, want one with %q", err, reason)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

func read(t *testing.T, m *sim.Machine, path string) string {
	t.Helper()
	content, err := os.ReadFile(filepath.Join(m.Root(), path))
	must(t, err)
	return string(content)
}

func exists(m *sim.Machine, path string) bool {
	_, err := os.Stat(filepath.Join(m.Root(), path))
	return err == nil
}

// kernelLog returns the log's records without their time stamps.
func kernelLog(t *testing.T, m *sim.Machine) []string {
	t.Helper()
	log := regexp.MustCompile(`(?m)^(\d+,\d+),\d+,-;`).ReplaceAllString(read(t, m, "dev/kmsg"), "$1;")
	return strings.FieldsFunc(log, func(r rune) bool { return r == '\n' })
}
