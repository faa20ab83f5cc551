package kubectl

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"

	"github.com/gpuward/gpuward/pkg/api"
	"github.com/gpuward/gpuward/pkg/api/inventory"
	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

// scope narrows the fleet to one node, or to the nodes that a label selector matches.
type scope struct{ node, labels string }

// onNode returns a field selector for the scope's node, if it has one.
func (s scope) onNode(field string) string {
	if s.node == "" {
		return ""
	}
	return fields.OneTermEqualSelector(field, s.node).String()
}

// fleet is the little that is kept of four lists. Each is read into a map of its own, keyed by node.
type fleet struct {
	gpus      map[string][]inventory.GPU
	nodes     map[string]inventory.NodeState
	pools     map[string]pool
	allocated map[string][]string
}

// pool is the newest generation of a node's ResourceSlices.
type pool struct {
	generation int64
	offered    []string // GPUs with an untainted device
}

func (c *cluster) readInventory(ctx context.Context, s scope) (*inventory.Inventory, error) {
	var f fleet
	var errs [4]error
	var lists sync.WaitGroup
	lists.Go(func() { f.gpus, errs[0] = c.readGPUs(ctx, s) })
	lists.Go(func() { f.nodes, errs[1] = c.readNodes(ctx, s) })
	lists.Go(func() { f.pools, errs[2] = c.readPools(ctx, s) })
	lists.Go(func() { f.allocated, errs[3] = c.readAllocated(ctx) })
	lists.Wait()
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	return f.inventory(s), nil
}

// readNodeState tells whether a node's plugin is there. It never returns NodeUnreported.
func (c *cluster) readNodeState(ctx context.Context, node string) (_ inventory.NodeState, err error) {
	var f fleet
	if f.nodes, err = c.readNodes(ctx, scope{node: node}); err != nil {
		return "", err
	}
	if f.pools, err = c.readPools(ctx, scope{node: node}); err != nil {
		return "", err
	}
	return f.state(node), nil
}

func (c *cluster) readGPUs(ctx context.Context, s scope) (map[string][]inventory.GPU, error) {
	gpus := map[string][]inventory.GPU{}
	return gpus, c.eachGPU(ctx, s.onNode(v1alpha1.FieldNodeName), func(g *v1alpha1.GPU) {
		status := &g.Status
		gpus[g.Spec.NodeName] = append(gpus[g.Spec.NodeName], inventory.GPU{
			Device: g.Spec.Device, UUID: plain(status.UUID), Serial: plain(status.Serial), Product: plain(status.Product),
			PCIAddress: plain(status.PCIAddress), Health: string(cmp.Or(status.Health, v1alpha1.Unknown)), Fenced: status.Fenced,
			Cause: plain(status.Cause), Remedy: plain(status.Remedy), Since: troubledSince(status),
		})
	})
}

// troubledSince returns when a GPU was fenced or stopped being Healthy, or else the zero time.
func troubledSince(status *v1alpha1.GPUStatus) time.Time {
	conditionType := v1alpha1.ConditionHealthy
	switch {
	case status.Fenced:
		conditionType = v1alpha1.ConditionInService
	case len(status.Faults) > 0:
		return status.Faults[0].Since.UTC()
	}
	if condition := meta.FindStatusCondition(status.Conditions, conditionType); condition != nil && condition.Status != metav1.ConditionTrue {
		return condition.LastTransitionTime.UTC()
	}
	return time.Time{}
}

func (c *cluster) readNodes(ctx context.Context, s scope) (map[string]inventory.NodeState, error) {
	states := map[string]inventory.NodeState{}
	options := metav1.ListOptions{FieldSelector: s.onNode(metav1.ObjectNameField), LabelSelector: s.labels}
	return states, eachPage(ctx, c.kube.CoreV1().Nodes().List, options, func(page *corev1.NodeList) {
		for _, node := range page.Items {
			ready := slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
				return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
			})
			switch {
			case !ready:
				states[node.Name] = inventory.NodeNotReady
			case node.Spec.Unschedulable:
				states[node.Name] = inventory.NodeUnschedulable
			default:
				states[node.Name] = inventory.NodeReady
			}
		}
	})
}

func (c *cluster) readPools(ctx context.Context, s scope) (map[string]pool, error) {
	pools := map[string]pool{}
	selector := fields.Set{resourceapi.ResourceSliceSelectorDriver: api.DriverName}
	if s.node != "" {
		selector[resourceapi.ResourceSliceSelectorNodeName] = s.node
	}
	options := metav1.ListOptions{FieldSelector: selector.String()}
	return pools, eachPage(ctx, c.kube.ResourceV1().ResourceSlices().List, options, func(page *resourceapi.ResourceSliceList) {
		for _, slice := range page.Items {
			name, generation := slice.Spec.Pool.Name, slice.Spec.Pool.Generation
			p := pools[name]
			if generation < p.generation {
				continue
			}
			if generation > p.generation {
				p = pool{generation: generation}
			}
			for _, d := range slice.Spec.Devices {
				if !slices.ContainsFunc(d.Taints, keepsClaimsAway) {
					p.offered = addGPUOf(p.offered, d.Name)
				}
			}
			pools[name] = p
		}
	})
}

func keepsClaimsAway(t resourceapi.DeviceTaint) bool {
	return t.Effect == resourceapi.DeviceTaintEffectNoSchedule || t.Effect == resourceapi.DeviceTaintEffectNoExecute
}

func (c *cluster) readAllocated(ctx context.Context) (map[string][]string, error) {
	allocated := map[string][]string{}
	return allocated, eachPage(ctx, c.kube.ResourceV1().ResourceClaims(metav1.NamespaceAll).List, metav1.ListOptions{}, func(page *resourceapi.ResourceClaimList) {
		for i := range page.Items {
			for _, result := range ourResults(&page.Items[i]) {
				if !isAdmin(result) {
					allocated[result.Pool] = addGPUOf(allocated[result.Pool], result.Device)
				}
			}
		}
	})
}

// ourResults returns the devices of gpuward's driver that are allocated to a claim.
func ourResults(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	if claim.Status.Allocation == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(claim.Status.Allocation.Devices.Results), func(r resourceapi.DeviceRequestAllocationResult) bool {
		return r.Driver != api.DriverName
	})
}

func isAdmin(r resourceapi.DeviceRequestAllocationResult) bool {
	return r.AdminAccess != nil && *r.AdminAccess
}

// addGPUOf adds the physical GPU of a device to a set.
func addGPUOf(gpus []string, device string) []string {
	gpu := api.GPUName(device)
	if slices.Contains(gpus, gpu) {
		return gpus
	}
	return append(gpus, gpu)
}

func (f *fleet) state(node string) inventory.NodeState {
	state := cmp.Or(f.nodes[node], inventory.NodeNotReady)
	if _, published := f.pools[node]; !published && state != inventory.NodeNotReady {
		return inventory.NodePluginGone
	}
	return state
}

// silent reports whether nothing keeps the GPU objects of a node in that state up to date.
func silent(state inventory.NodeState) bool {
	return state == inventory.NodeNotReady || state == inventory.NodePluginGone
}

func (f *fleet) inventory(s scope) *inventory.Inventory {
	all := &inventory.Inventory{APIVersion: inventory.APIVersion, Kind: inventory.Kind, Products: []inventory.Product{}, Nodes: []inventory.Node{}}
	names := slices.AppendSeq(slices.Collect(maps.Keys(f.gpus)), maps.Keys(f.pools))
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		if _, matches := f.nodes[name]; s.labels != "" && !matches {
			continue
		}
		node := inventory.Node{Name: name, State: f.state(name), Products: []inventory.Product{}, GPUs: f.gpus[name]}
		if node.GPUs == nil {
			node.GPUs = []inventory.GPU{}
			if !silent(node.State) {
				node.State = inventory.NodeUnreported
			}
		}
		slices.SortFunc(node.GPUs, func(a, b inventory.GPU) int { return compareDevices(a.Device, b.Device) })
		for i := range node.GPUs {
			g := &node.GPUs[i]
			if silent(node.State) {
				g.Health = api.HealthUnknown
			}
			g.Allocated = slices.Contains(f.allocated[name], g.Device)
			g.Free = node.State == inventory.NodeReady && slices.Contains(f.pools[name].offered, g.Device) &&
				!g.Fenced && g.Health != api.HealthUnhealthy && !g.Allocated
			count(g, &all.Counts, product(&all.Products, g.Product), &node.Counts, product(&node.Products, g.Product))
		}
		all.Nodes = append(all.Nodes, node)
	}
	return all
}

// product returns the counts of a product, which it first adds to the sorted list if need be.
func product(products *[]inventory.Product, name string) *inventory.Counts {
	i, found := slices.BinarySearchFunc(*products, name, func(p inventory.Product, name string) int { return strings.Compare(p.Name, name) })
	if !found {
		*products = slices.Insert(*products, i, inventory.Product{Name: name})
	}
	return &(*products)[i].Counts
}

func count(g *inventory.GPU, tallies ...*inventory.Counts) {
	for _, counts := range tallies {
		counts.Total++
		if g.Health == api.HealthHealthy || g.Health == api.HealthDegraded {
			counts.Healthy++
		}
		if g.Allocated {
			counts.Allocated++
		}
		if g.Free {
			counts.Free++
		}
	}
}
