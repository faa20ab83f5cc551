package plugin

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/klog/v2"
	"k8s.io/utils/ptr"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/publish"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/pkg/api"
)

// inherit judges the XIDs in the slices that NVIDIA's plugin left, which are its only record of
// them. It must end before the publisher overwrites those slices, and waits out an API outage.
//
// Their gpu-lost taint goes on every GPU when one is lost. It means nothing that the first probe
// of each GPU does not find out.
func (p *plugin) inherit(ctx context.Context) {
	tried := sync.OnceFunc(func() { close(p.inherited) })
	defer tried()
	logger := klog.FromContext(ctx)
	for pauses, first := publish.Backoff(), true; ; first = false {
		slices, err := p.lookAround(ctx)
		if err == nil {
			for _, slice := range slices {
				for _, device := range slice.Spec.Devices {
					p.inheritDevice(ctx, device)
				}
			}
			return
		}
		if first && ctx.Err() == nil {
			logger.Error(err, "Cannot read the ResourceSlices; they are published once the API server answers")
		}
		p.publisher.Blocked(err)
		tried()
		select {
		case <-ctx.Done():
			return
		case <-time.After(pauses.Step()):
		}
	}
}

// lookAround returns the node's slices, and warns if a device plugin hands out the same GPUs.
func (p *plugin) lookAround(ctx context.Context) ([]resourceapi.ResourceSlice, error) {
	ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
	defer cancel()
	list, err := p.client.ResourceV1().ResourceSlices().List(ctx, publish.ListOptions(p.config.NodeName))
	if err != nil {
		return nil, err
	}
	// The publisher reports a Node that it cannot get.
	if node, err := p.client.CoreV1().Nodes().Get(ctx, p.config.NodeName, metav1.GetOptions{}); err == nil {
		for name, offered := range node.Status.Allocatable {
			if (name == "nvidia.com/gpu" || strings.HasPrefix(string(name), "nvidia.com/mig-")) && !offered.IsZero() {
				klog.FromContext(ctx).Info("Warning: the NVIDIA device plugin also serves this node, so a GPU can be given to two pods",
					"resource", name, "allocatable", offered.String(), "remedy", "remove the device plugin from this node")
			}
		}
	}
	return list.Items, nil
}

func (p *plugin) inheritDevice(ctx context.Context, device resourceapi.Device) {
	if _, ours := device.Attributes[api.AttributeHealth]; ours {
		return
	}
	for _, taint := range device.Taints {
		xid, err := strconv.Atoi(taint.Value)
		if taint.Key != api.TaintXID || err != nil {
			continue
		}
		snapshot, err := p.state.Settled(ctx)
		if err != nil {
			return
		}
		if subject := subjectOf(device, snapshot); subject.Address != "" {
			p.monitor.Inherit(ctx, subject, xid)
		}
	}
}

// subjectOf returns what a device in a slice is now. Its address is empty if it is no longer here.
func subjectOf(device resourceapi.Device, snapshot *state.Snapshot) health.Subject {
	uuid := ptr.Deref(device.Attributes[api.AttributeUUID].StringValue, "")
	for _, d := range snapshot.Devices {
		if d.UUID == uuid && uuid != "" || uuid == "" && d.Name == device.Name {
			return health.Subject{Address: d.Address, Scope: d.Scope()}
		}
	}
	// NVML may not have shown the GPU yet.
	address, _ := gpu.ParseAddress(ptr.Deref(device.Attributes[api.AttributePCIBusID].StringValue, ""))
	if g, _ := snapshot.GPU(address); g.Card != nil {
		return health.Subject{}
	}
	return health.Subject{Address: address}
}
