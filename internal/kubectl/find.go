package kubectl

import (
	"cmp"
	"context"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/fields"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

var uuidPattern = regexp.MustCompile(`^(?:gpu-)?([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})$`)

func nameOf(g *v1alpha1.GPU) string { return g.Spec.NodeName + "/" + g.Spec.Device }

// compareDevices puts gpu-2 before gpu-10.
func compareDevices(a, b string) int { return cmp.Or(len(a)-len(b), strings.Compare(a, b)) }

func splitNames(args []string) []string {
	return strings.Fields(strings.ReplaceAll(strings.Join(args, " "), ",", " "))
}

// findAll returns each named GPU once. It fails unless all are known, so that a slip changes nothing.
func (c *cluster) findAll(ctx context.Context, args []string) ([]*v1alpha1.GPU, error) {
	var gpus []*v1alpha1.GPU
	for _, name := range splitNames(args) {
		g, err := c.find(ctx, name)
		if err != nil {
			return nil, err
		}
		if !slices.ContainsFunc(gpus, func(other *v1alpha1.GPU) bool { return other.Name == g.Name }) {
			gpus = append(gpus, g)
		}
	}
	return gpus, nil
}

// find takes a UUID, NODE/DEVICE, NODE/ADDRESS or the object's name, in any letter case.
func (c *cluster) find(ctx context.Context, typed string) (*v1alpha1.GPU, error) {
	name := strings.TrimPrefix(strings.ToLower(typed), "gpu."+v1alpha1.Group+"/")
	if uuid := uuidPattern.FindStringSubmatch(name); uuid != nil {
		return c.findUUID(ctx, "GPU-"+uuid[1])
	}
	node, device, hasSlash := strings.Cut(name, "/")
	if !hasSlash {
		gpus, err := c.selectGPUs(ctx, "metadata.name", name)
		if err != nil {
			return nil, err
		}
		if len(gpus) > 0 {
			return gpus[0], nil
		}
	}

	gpus, err := c.selectGPUs(ctx, v1alpha1.FieldNodeName, node)
	if err != nil {
		return nil, err
	}
	if len(gpus) == 0 {
		return nil, fmt.Errorf("there is no GPU %q: name one as NODE/DEVICE or by its UUID; 'kubectl get gpus' lists them", typed)
	}
	devices := make([]string, len(gpus))
	for i, g := range gpus {
		// nvidia-smi writes an address with four more zeros, and the kernel log without the function.
		address := g.Status.PCIAddress
		switch {
		case device == g.Spec.Device, address != "" && slices.Contains([]string{address, "0000" + address, strings.TrimSuffix(address, ".0")}, device):
			return g, nil
		case g.HasDevice(device):
			return nil, fmt.Errorf("%q is a MIG device: name its whole GPU, %s", typed, nameOf(g))
		}
		devices[i] = g.Spec.Device
	}
	return nil, fmt.Errorf("there is no GPU %q: name one as %s/DEVICE, with one of %s", typed, node, strings.Join(devices, ", "))
}

func (c *cluster) findUUID(ctx context.Context, uuid string) (*v1alpha1.GPU, error) {
	gpus, err := c.selectGPUs(ctx, v1alpha1.FieldUUID, uuid)
	switch {
	case err != nil:
		return nil, err
	case len(gpus) == 0:
		return nil, fmt.Errorf("no GPU has the UUID %s: 'kubectl get gpus -o wide' lists them", uuid)
	case len(gpus) > 1: // The card has moved, and its old slot remembers it.
		return nil, fmt.Errorf("both %s and %s have the UUID %s: name one of them", nameOf(gpus[0]), nameOf(gpus[1]), uuid)
	}
	return gpus[0], nil
}

func (c *cluster) selectGPUs(ctx context.Context, field, value string) (gpus []*v1alpha1.GPU, err error) {
	err = c.eachGPU(ctx, fields.OneTermEqualSelector(field, value).String(), func(g *v1alpha1.GPU) { gpus = append(gpus, g) })
	slices.SortFunc(gpus, func(a, b *v1alpha1.GPU) int { return compareDevices(a.Spec.Device, b.Spec.Device) })
	return gpus, err
}
