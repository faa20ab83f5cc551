package cdi

import (
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"

	"github.com/gpuward/gpuward/internal/atomicfile"
)

// HookName is the program that the container runtime runs, on the host, for each container.
const HookName = "nvidia-cdi-hook"

// FindHook returns the hook that was shipped with this binary, or else the one on PATH.
func FindHook() (path string, found bool) {
	if self, err := os.Executable(); err == nil {
		if path, err := exec.LookPath(filepath.Join(filepath.Dir(self), HookName)); err == nil {
			return path, true
		}
	}
	path, err := exec.LookPath(HookName)
	return path, err == nil
}

// installHook copies the hook, and returns the copy's identity. A container that starts meanwhile
// runs either the old hook or the new one.
func installHook(source, target string) (fs.FileInfo, error) {
	content, err := os.ReadFile(source)
	if err != nil {
		return nil, err
	}
	const mode = 0o755
	if info, err := os.Stat(target); err == nil && info.Mode() == mode {
		if old, err := os.ReadFile(target); err == nil && bytes.Equal(old, content) {
			return info, nil
		}
	}
	if err := atomicfile.Write(target, content, mode); err != nil {
		return nil, err
	}
	return os.Stat(target)
}
