package cdi

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuward/gpuward/internal/gpu"
)

// capabilityNodes returns the two device nodes that give access to a MIG device.
//
// NVML creates them in its caller's /dev, so the host has none for an instance that the plugin has
// created. The runtime makes a node from its numbers alone.
func (s *Specs) capabilityNodes(root gpu.Root, parentMinor int, scope gpu.Scope) ([]*specs.DeviceNode, error) {
	gi := fmt.Sprintf("gpu%d/gi%d", parentMinor, scope.GI)
	var nodes []*specs.DeviceNode
	for _, capability := range []string{gi + "/access", fmt.Sprintf("%s/ci%d/access", gi, scope.CI)} {
		minor, err := s.procNumber("driver/nvidia-caps/mig-minors", capability, capability+` (\d+)`)
		if err != nil {
			return nil, err
		}
		node := &specs.DeviceNode{Path: fmt.Sprintf("/dev/nvidia-caps/nvidia-cap%d", minor)}
		if info, err := os.Stat(filepath.Join(root.Devices.Local, node.Path)); err == nil && info.Mode()&fs.ModeCharDevice != 0 {
			node.HostPath = filepath.Join(root.Devices.Host, node.Path)
		} else if node.Major, err = s.procNumber("devices", "nvidia-caps", ` *(\d+) nvidia-caps`); err == nil {
			node.Type, node.Minor = "c", minor
		} else {
			return nil, fmt.Errorf("%w, and %w", missingNode(root, node.Path), err)
		}
		nodes = append(nodes, node)
	}
	return nodes, nil
}

// procNumber returns the number in the line of a file in procfs that matches the pattern.
func (s *Specs) procNumber(file, what, pattern string) (int64, error) {
	path := filepath.Join(s.config.Procfs, file)
	content, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	match := regexp.MustCompile(`(?m)^` + pattern + `$`).FindSubmatch(content)
	if match == nil {
		return 0, fmt.Errorf("%s does not list %s", path, what)
	}
	return strconv.ParseInt(string(match[1]), 10, 64)
}
