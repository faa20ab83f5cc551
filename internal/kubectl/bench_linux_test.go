package kubectl

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"
)

// BenchmarkFleet runs the real binary. It reports the binary's own CPU time and peak resident memory.
func BenchmarkFleet(b *testing.B) {
	binary := filepath.Join(b.TempDir(), "kubectl-gpuward")
	if out, err := exec.Command("go", "build", "-o", binary, "../../cmd/kubectl-gpuward").CombinedOutput(); err != nil {
		b.Fatalf("%v: %s", err, out)
	}
	for _, gpus := range []int{4_000, 40_000} {
		server := largeFleet(gpus).serve(b)
		for _, args := range []string{"status", "inventory -o json", "inventory -o yaml"} {
			b.Run(fmt.Sprintf("%d/%s", gpus, args), func(b *testing.B) {
				var cpu time.Duration
				var peak int
				for b.Loop() {
					cmd := exec.Command(binary, append(strings.Fields(args), server)...)
					cmd.Stderr = b.Output()
					must(b, cmd.Start())
					peak = max(peak, peakKiB(cmd.Process.Pid))
					must(b, cmd.Wait())
					cpu += cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()
				}
				b.ReportMetric(cpu.Seconds()/float64(b.N), "cpu-s/op")
				b.ReportMetric(float64(peak)/1024, "peak-MiB")
			})
		}
	}
}

// peakKiB follows a process's high-water mark until it ends. The figure that wait returns would
// include the memory of its parent.
func peakKiB(pid int) (peak int) {
	for range time.Tick(2 * time.Millisecond) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
		_, mark, _ := strings.Cut(string(status), "VmHWM:")
		if _, err := fmt.Sscan(mark, &peak); err != nil {
			break
		}
	}
	return peak
}
