package host

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	securejoin "github.com/cyphar/filepath-securejoin"

	"github.com/gpuward/gpuward/internal/gpu"
)

const library = "libnvidia-ml.so.1"

// Mounts tells how the plugin sees the host's files.
type Mounts struct {
	// DriverRoot is the driver root on the host. With "/", the usual roots are all tried.
	DriverRoot string
	// ContainerDriverRoot, if it exists, is where DriverRoot is mounted.
	ContainerDriverRoot string
	// HostRoot, if it exists, is where the host's "/" is mounted.
	HostRoot string
}

// FindDriver returns the first driver root that holds NVML. Its error lists the places tried.
func (m Mounts) FindDriver() (gpu.Root, error) {
	roots := []string{m.DriverRoot}
	if m.DriverRoot == "/" {
		roots = append(roots,
			"/run/nvidia/driver",          // GPU Operator
			"/home/kubernetes/bin/nvidia", // GKE
			"/usr/local",                  // older Talos
		)
	}
	dirs := []string{
		"usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu",
		"usr/lib/x86_64-linux-gnu/nvidia/current", "usr/lib/aarch64-linux-gnu/nvidia/current",
		"lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "usr/lib", "lib", ".",
		"usr/local/glibc/usr/lib", // Talos, whose programs and firmware are outside that prefix
	}
	var tried []string
	for _, root := range roots {
		files := m.path(root)
		for _, dir := range dirs {
			// An absolute link is relative to the root, not to the plugin's container.
			path, err := securejoin.SecureJoin(files.Local, filepath.Join(dir, library))
			if err == nil && exists(path) {
				return gpu.Root{Files: files, Devices: m.devRoot(files), Library: path}, nil
			}
		}
		if files.Local != root {
			root += " (mounted at " + files.Local + ")"
		}
		tried = append(tried, root)
	}
	if exists(m.path("/dev/dxg").Local) {
		return gpu.Root{}, fmt.Errorf("%s not found: this node runs under WSL2, which is not supported", library)
	}
	return gpu.Root{}, fmt.Errorf("%s not found under %s, in any of %s: install the NVIDIA driver or set --nvidia-driver-root",
		library, strings.Join(tried, ", "), strings.Join(dirs, ", "))
}

func (m Mounts) devRoot(files gpu.Path) gpu.Path {
	if exists(filepath.Join(files.Local, "dev")) {
		return files
	}
	return m.path("/")
}

// path returns where the plugin sees a path of the host.
func (m Mounts) path(host string) gpu.Path {
	if rel, err := filepath.Rel(m.DriverRoot, host); err == nil && filepath.IsLocal(rel) && exists(m.ContainerDriverRoot) {
		return gpu.Path{Host: host, Local: filepath.Join(m.ContainerDriverRoot, rel)}
	}
	if exists(m.HostRoot) {
		// The root itself may be behind an absolute link, as /var/run is.
		if local, err := securejoin.SecureJoin(m.HostRoot, host); err == nil {
			return gpu.Path{Host: host, Local: local}
		}
	}
	return gpu.Path{Host: host, Local: host}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
