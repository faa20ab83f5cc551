// Package inventory is the format that "kubectl gpuward inventory -o json" prints. Within one
// APIVersion, fields and node states may be added, and none is removed or changes its meaning.
package inventory

import "time"

// The format's name.
const (
	APIVersion = "inventory.gpuward.dev/v1"
	Kind       = "Inventory"
)

// Inventory counts and lists the physical GPUs of a cluster. Its lists are sorted, and never null.
type Inventory struct {
	APIVersion string `json:"apiVersion"`
	Kind       string `json:"kind"`
	Counts
	Products []Product `json:"products"`
	Nodes    []Node    `json:"nodes"`
}

// Counts are numbers of physical GPUs. They overlap: a broken GPU can be allocated, a cordoned one
// is healthy but not free, and one that is not monitored can be free.
type Counts struct {
	// Total includes GPUs that are broken or missing.
	Total int `json:"total"`
	// Healthy counts those whose health is Healthy or Degraded.
	Healthy int `json:"healthy"`
	// Allocated counts those of which a claim holds all, a MIG device or a share. Admin access holds nothing.
	Allocated int `json:"allocated"`
	// Free counts those that a new pod can have: on a [NodeReady] node, offered in a ResourceSlice,
	// and neither fenced, Unhealthy nor allocated.
	Free int `json:"free"`
}

// Product counts the GPUs of one model.
type Product struct {
	// Name is empty for GPUs that NVML has never shown.
	Name string `json:"name"`
	Counts
}

// Node counts and lists the GPUs of one node.
type Node struct {
	Name  string    `json:"name"`
	State NodeState `json:"state"`
	Counts
	Products []Product `json:"products"`
	GPUs     []GPU     `json:"gpus"`
}

// NodeState says whether a node can take new work. Only a [NodeReady] one has free GPUs.
type NodeState string

// The states. Where several apply, the last of them counts.
const (
	NodeReady NodeState = "Ready"
	// NodeUnschedulable is a node that has been cordoned.
	NodeUnschedulable NodeState = "Unschedulable"
	// NodeUnreported has ResourceSlices but no GPU objects, so none of its GPUs is counted.
	NodeUnreported NodeState = "Unreported"
	// NodePluginGone has no ResourceSlice. The health of its GPUs is Unknown.
	NodePluginGone NodeState = "PluginGone"
	// NodeNotReady is not Ready, or has no Node object. The health of its GPUs is Unknown.
	NodeNotReady NodeState = "NotReady"
)

// GPU is one physical GPU. Its text is plain and on one line.
type GPU struct {
	Device     string `json:"device"`
	UUID       string `json:"uuid,omitempty"`
	Serial     string `json:"serial,omitempty"`
	Product    string `json:"product,omitempty"`
	PCIAddress string `json:"pciAddress,omitempty"`
	// Health is Healthy, Degraded, Unhealthy or Unknown.
	Health    string `json:"health"`
	Fenced    bool   `json:"fenced"`
	Allocated bool   `json:"allocated"`
	Free      bool   `json:"free"`
	// Cause, Remedy and Since tell of a GPU that was fenced or not Healthy at the plugin's last word.
	Cause  string    `json:"cause,omitempty"`
	Remedy string    `json:"remedy,omitempty"`
	Since  time.Time `json:"since,omitzero"`
}
