package v1alpha1

import (
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/validation"
)

func TestObjectNamesAreValidAndDistinct(t *testing.T) {
	nodes := []string{"node1", "node1.gpu-1", "ip-10-0-0-1.ec2.internal"}
	for _, long := range []string{strings.Repeat("a.", 126), "a" + strings.Repeat("a.", 125), strings.Repeat("a-", 126)} {
		nodes = append(nodes, long+"x", long+"y")
	}
	seen := map[string]bool{}
	for _, node := range nodes {
		for _, device := range []string{"gpu-1", "gpu-10", UnnamedDevice("10000:3B:00.0")} {
			name := ObjectName(node, device)
			if problems := validation.IsDNS1123Subdomain(name); problems != nil || seen[name] {
				t.Errorf("the name %q is taken (%t) or invalid: %v", name, seen[name], problems)
			}
			seen[name] = true
		}
	}
	if !seen["node1.pci-10000-3b-00-0"] {
		t.Errorf("a short name is not NODE.DEVICE: %v", seen)
	}
}

func TestGPUHasItsOwnDevicesAndNoNeighbours(t *testing.T) {
	g := GPU{Spec: GPUSpec{Device: "gpu-1"}}
	for name, want := range map[string]bool{"gpu-1": true, "gpu-1-mig-1g5gb-19-0": true, "gpu-10": false, "gpu-10-mig-1g5gb-19-0": false} {
		if got := g.HasDevice(name); got != want {
			t.Errorf("HasDevice(%q) = %t, want %t", name, got, want)
		}
	}
}
