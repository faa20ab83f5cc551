package host

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/gpuward/gpuward/internal/gpu"
)

const smiTimeout = 15 * time.Second

// SetTimeSlice sets the time slice of a GPU, from 0, the default, to 3. NVML has no call for it, so
// this runs the driver's nvidia-smi. An error of the class [gpu.Unchanged] means that nothing was set.
func SetTimeSlice(ctx context.Context, root gpu.Root, uuid string, level int) error {
	smi, err := findSMI(root)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, smiTimeout)
	defer cancel()
	cmd := exec.CommandContext(ctx, smi, "compute-policy", "-i", uuid, "--set-timeslice", strconv.Itoa(level))
	// A search path would also bring in the host's libc, and a longer path may hold LD_PRELOAD's separators.
	cmd.Dir, cmd.Env = filepath.Dir(root.Library), append(os.Environ(), "LD_PRELOAD=./"+filepath.Base(root.Library))
	// An orphan could make its change after the next plugin has undone it.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}

	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread() // Pdeathsig follows the thread that started the child.
		defer runtime.UnlockOSThread()
		output, err := cmd.CombinedOutput()
		if err != nil {
			const limit = 300
			output = bytes.TrimSpace(output)
			failure := &gpu.Error{Message: fmt.Sprintf("nvidia-smi: %v: %q", err, output[:min(len(output), limit)])}
			if cmd.ProcessState == nil || cmd.ProcessState.Exited() {
				failure.Class = gpu.Unchanged
			}
			err = failure
		}
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done(): // A child that is stuck in the driver survives its kill.
		return fmt.Errorf("nvidia-smi did not finish: %w", ctx.Err())
	}
}

func findSMI(root gpu.Root) (string, error) {
	dirs := []string{"usr/bin", "bin", "opt/bin", "usr/local/bin", "usr/sbin", "sbin", "."}
	for _, dir := range dirs {
		if path, err := securejoin.SecureJoin(root.Files.Local, filepath.Join(dir, "nvidia-smi")); err == nil && exists(path) {
			return path, nil
		}
	}
	return "", &gpu.Error{Class: gpu.Unchanged, Message: fmt.Sprintf("nvidia-smi not found under %s, in any of %s", root.Files.Host, strings.Join(dirs, ", "))}
}
