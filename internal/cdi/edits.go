package cdi

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/yaml"
	specs "tags.cncf.io/container-device-interface/specs-go"

	"github.com/gpuward/gpuward/internal/gpu"
)

// maxAge is when Refresh looks again for optional files, such as a daemon's socket.
const maxAge = 5 * time.Minute

// part is the edits for the driver or for one GPU, with host paths.
type part struct {
	edits specs.ContainerEdits
	// yaml is the edits as a spec has them. Encoding them would be the largest part of a Prepare.
	yaml []byte
	// files are those that the edits name, by the plugin's path for them.
	files map[string]fs.FileInfo
	made  time.Time
}

// partKey has all that a part depends on besides its files. For the driver's part, gpu is zero.
type partKey struct {
	driver gpu.Driver
	gpu    gpuKey
}

type gpuKey struct {
	address gpu.Address
	uuid    string
	minor   int
}

// intact reports whether the part names only files that are still there, and still as they were.
func (p *part) intact() bool {
	for path, was := range p.files {
		if now, err := os.Stat(path); err != nil || !os.SameFile(was, now) || was.Size() != now.Size() || was.Mode() != now.Mode() {
			return false
		}
	}
	return true
}

// part returns a part that is intact and no older than age. An incomplete one is never cached.
func (s *Specs) part(key partKey, age time.Duration) (*part, error) {
	s.mu.Lock()
	cached := s.parts[key.gpu]
	s.mu.Unlock()
	if cached.driver == key.driver && cached.part != nil && time.Since(cached.made) < age && cached.intact() {
		return cached.part, nil
	}

	p, err := s.newPart(key)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if cached.part != nil && !reflect.DeepEqual(cached.edits, p.edits) {
		s.generation++
	}
	s.parts[key.gpu] = cachedPart{key.driver, p}
	return p, nil
}

func (s *Specs) newPart(key partKey) (*part, error) {
	root := key.driver.Root
	if key.gpu != (gpuKey{}) {
		edits, err := s.gpuEdits(key.driver, gpu.GPU{Address: key.gpu.address, UUID: key.gpu.uuid, Minor: key.gpu.minor})
		if err != nil {
			return nil, err
		}
		p, err := toHost(edits, root, fmt.Sprintf("/dev/nvidia%d", key.gpu.minor))
		if err != nil {
			return nil, err
		}
		p.yaml, err = deviceYAML(p.edits)
		return p, err
	}

	edits, err := s.commonEdits(key.driver)
	if err != nil {
		return nil, err
	}
	p, err := toHost(edits, root, "/dev/nvidiactl")
	if err != nil {
		return nil, err
	}
	if s.config.HookSource != "" {
		if p.files[s.config.HookPath], err = installHook(s.config.HookSource, s.config.HookPath); err != nil {
			return nil, fmt.Errorf("install the CDI hook: %w", err)
		}
	}
	if uvm := "/dev/nvidia-uvm"; !hasNode(edits, uvm) {
		// Graphics work does without it, and its module may be loaded at any moment.
		p.made = time.Time{}
		s.warnOnce.Do(func() {
			s.logger.Info("CUDA will not work in containers until a device node exists",
				"path", filepath.Join(root.Devices.Host, uvm), "remedy", "run nvidia-modprobe -u -c 0 on the node")
		})
	}
	// This keeps NVIDIA's container runtime, if the node has it, from adding other GPUs.
	if env := "NVIDIA_VISIBLE_DEVICES=void"; !slices.Contains(p.edits.Env, env) {
		p.edits.Env = append(p.edits.Env, env)
	}
	p.yaml, err = yaml.Marshal(map[string]specs.ContainerEdits{"containerEdits": p.edits})
	return p, err
}

// deviceYAML returns an entry in a spec's list of devices, up to the line with its name.
func deviceYAML(edits specs.ContainerEdits) ([]byte, error) {
	return yaml.Marshal([]map[string]specs.ContainerEdits{{"containerEdits": edits}})
}

// toHost rewrites the paths in edits for the container runtime. nvcdi only warns of a missing
// device node, so toHost also makes sure of the one that is required.
func toHost(edits specs.ContainerEdits, root gpu.Root, required string) (*part, error) {
	if !hasNode(edits, required) {
		return nil, missingNode(root, required)
	}
	p := &part{edits: edits, files: map[string]fs.FileInfo{}, made: time.Now()}
	rewrite := func(path *string, dir gpu.Path) error {
		info, err := os.Stat(*path)
		p.files[*path] = info
		if rel, relErr := filepath.Rel(dir.Local, *path); relErr == nil && filepath.IsLocal(rel) {
			*path = filepath.Join(dir.Host, rel)
		}
		return err
	}
	for _, node := range edits.DeviceNodes {
		if node.HostPath == "" {
			node.HostPath = node.Path
		}
		if err := rewrite(&node.HostPath, root.Devices); err != nil {
			return nil, err
		}
	}
	for _, mount := range edits.Mounts {
		if err := rewrite(&mount.HostPath, root.Files); err != nil {
			return nil, err
		}
	}
	// nvcdi's order varies from run to run, which would look like a change.
	slices.SortStableFunc(edits.Mounts, func(a, b *specs.Mount) int { return strings.Compare(a.ContainerPath, b.ContainerPath) })
	return p, nil
}

func hasNode(edits specs.ContainerEdits, path string) bool {
	return slices.ContainsFunc(edits.DeviceNodes, func(n *specs.DeviceNode) bool { return n.Path == path })
}

func missingNode(root gpu.Root, path string) error {
	return fmt.Errorf("the host has no device node %s: run nvidia-smi on the node to create it", filepath.Join(root.Devices.Host, path))
}
