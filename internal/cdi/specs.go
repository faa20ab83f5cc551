// Package cdi writes the CDI spec of each claim, under the file names and IDs that NVIDIA's
// plugin uses. A spec is derived state, and names only files that existed when it was written.
package cdi

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"k8s.io/klog/v2"
	"sigs.k8s.io/yaml"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuward/gpuward/internal/atomicfile"
	"github.com/gpuward/gpuward/internal/gpu"
)

const (
	kind       = "k8s.gpu.nvidia.com/claim"
	filePrefix = "k8s.gpu.nvidia.com-claim_"
	fileSuffix = ".yaml"
)

// ID returns the CDI ID of a device in a claim.
func ID(uid, device string) string { return kind + "=" + uid + "-" + device }

// Config configures [Specs].
type Config struct {
	// Dir is where the container runtime looks for specs.
	Dir string
	// HookPath is nvidia-cdi-hook on the host. Without it, specs have no hooks.
	HookPath string
	// HookSource, if set, is copied to HookPath, and again whenever that copy is lost.
	HookSource string
	Procfs     string
}

// Device is one device of a claim.
type Device struct {
	Name string
	GPU  *gpu.GPU
	// Scope is set for a MIG device.
	Scope gpu.Scope
}

// Specs is the directory of claim specs. Calls for different claims may overlap.
type Specs struct {
	config   Config
	logger   klog.Logger
	warnOnce sync.Once

	// mu guards the cache between claims. It is not held while a part is made.
	mu         sync.Mutex
	parts      map[gpuKey]cachedPart
	generation int
}

type cachedPart struct {
	driver gpu.Driver
	*part
}

// New returns the Specs in config.Dir.
func New(logger klog.Logger, config Config) *Specs {
	return &Specs{config: config, logger: logger, parts: map[gpuKey]cachedPart{}}
}

// Path returns the path of a claim's spec.
func (s *Specs) Path(uid string) string {
	return filepath.Join(s.config.Dir, filePrefix+uid+fileSuffix)
}

// Render returns the spec of a claim.
func (s *Specs) Render(uid string, driver gpu.Driver, devices []Device) ([]byte, error) {
	const anyAge = math.MaxInt64
	common, err := s.part(partKey{driver: driver}, anyAge)
	if err != nil {
		return nil, err
	}
	spec := specs.Spec{Kind: kind, ContainerEdits: common.edits}
	var entries []byte
	for _, d := range devices {
		name := uid + "-" + d.Name
		if slices.ContainsFunc(spec.Devices, func(other specs.Device) bool { return other.Name == name }) {
			continue
		}
		p, err := s.part(keyOf(driver, d.GPU), anyAge)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", d.Name, err)
		}
		edits, entry := p.edits, p.yaml
		if d.Scope.Level != gpu.WholeGPU {
			nodes, err := s.capabilityNodes(driver.Root, d.GPU.Minor, d.Scope)
			if err != nil {
				return nil, fmt.Errorf("%s: %w", d.Name, err)
			}
			edits.DeviceNodes = slices.Concat(edits.DeviceNodes, nodes)
			if entry, err = deviceYAML(edits); err != nil {
				return nil, err
			}
		}
		spec.Devices = append(spec.Devices, specs.Device{Name: name, ContainerEdits: edits})
		entries = fmt.Appendf(entries, "%s  name: %s\n", entry, name) // No CDI name needs quotes.
	}

	// An old runtime rejects a version that it does not know.
	version, err := specs.MinimumRequiredVersion(&spec)
	if err != nil {
		return nil, err
	}
	return fmt.Appendf(nil, "cdiVersion: %s\ndevices:\n%skind: %s\n%s", version, entries, kind, common.yaml), nil
}

func keyOf(driver gpu.Driver, g *gpu.GPU) partKey {
	return partKey{driver, gpuKey{g.Address, g.UUID, g.Minor}}
}

// Refresh makes the edits of the driver and the GPUs ready before a claim needs them. It returns
// a number that changes whenever specs that were rendered earlier may be out of date.
func (s *Specs) Refresh(driver gpu.Driver, gpus []*gpu.GPU) (generation int) {
	// Render meets any error again, and reports it to the claim that it concerns.
	if len(gpus) > 0 {
		_, _ = s.part(partKey{driver: driver}, maxAge)
	}
	for _, g := range gpus {
		_, _ = s.part(keyOf(driver, g), maxAge)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.generation
}

// Write stores a claim's spec, and reports whether the file had to change.
func (s *Specs) Write(uid string, spec []byte) (changed bool, err error) {
	if old, err := os.ReadFile(s.Path(uid)); err == nil && bytes.Equal(old, spec) {
		return false, nil
	}
	return true, atomicfile.Write(s.Path(uid), spec, 0o644)
}

// Remove removes a claim's spec, if there is one.
func (s *Specs) Remove(uid string) error { return atomicfile.Remove(s.Path(uid)) }

// DeviceNames returns the devices in a claim's spec: none if it is missing or damaged.
func (s *Specs) DeviceNames(uid string) []string {
	var spec specs.Spec
	content, err := os.ReadFile(s.Path(uid))
	if err != nil || yaml.Unmarshal(content, &spec) != nil {
		return nil
	}
	var names []string
	for _, device := range spec.Devices {
		if name, ok := strings.CutPrefix(device.Name, uid+"-"); ok {
			names = append(names, name)
		}
	}
	return names
}

// Open removes what a killed writer left, and returns the UIDs of the claims that have a spec.
func (s *Specs) Open() ([]string, error) {
	if err := atomicfile.Clean(s.config.Dir); err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(s.config.Dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	var uids []string
	for _, entry := range entries {
		rest, ours := strings.CutPrefix(entry.Name(), filePrefix)
		if uid, ok := strings.CutSuffix(rest, fileSuffix); ours && ok {
			uids = append(uids, uid)
		}
	}
	return uids, err
}
