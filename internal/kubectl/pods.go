package kubectl

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuward/gpuward/pkg/api/v1alpha1"
)

// gpuPod is a pod that has not finished, and has all or part of a GPU.
type gpuPod struct {
	*corev1.Pod
	devices []string
	// watcher is set if it has only admin access.
	watcher bool
}

func (p gpuPod) String() string { return p.Namespace + "/" + p.Name }

func (p gpuPod) state() string {
	if p.DeletionTimestamp != nil {
		return "Terminating"
	}
	return string(p.Status.Phase)
}

// podsOn starts from the node's pods, since claims cannot be selected by node and may be reserved
// for a group in place of its pods.
func (c *cluster) podsOn(ctx context.Context, g *v1alpha1.GPU) ([]gpuPod, error) {
	var onNode []corev1.Pod
	options := metav1.ListOptions{FieldSelector: scope{node: g.Spec.NodeName}.onNode("spec.nodeName")}
	err := eachPage(ctx, c.kube.CoreV1().Pods(metav1.NamespaceAll).List, options, func(page *corev1.PodList) { onNode = append(onNode, page.Items...) })
	if err != nil {
		return nil, err
	}
	var pods []gpuPod
	for i := range onNode {
		p := gpuPod{Pod: &onNode[i], watcher: true}
		if p.Status.Phase == corev1.PodSucceeded || p.Status.Phase == corev1.PodFailed {
			continue
		}
		for _, name := range claimNames(p.Pod) {
			claim, err := c.kube.ResourceV1().ResourceClaims(p.Namespace).Get(ctx, name, metav1.GetOptions{})
			if apierrors.IsNotFound(err) {
				continue
			} else if err != nil {
				return nil, err
			}
			for _, result := range ourResults(claim) {
				if result.Pool == g.Spec.NodeName && g.HasDevice(result.Device) {
					p.devices, p.watcher = append(p.devices, result.Device), p.watcher && isAdmin(result)
				}
			}
		}
		if slices.Sort(p.devices); len(p.devices) > 0 {
			p.devices = slices.Compact(p.devices)
			pods = append(pods, p)
		}
	}
	return pods, nil
}

// claimNames returns the claims that a pod names, and those made for it from a template or for nvidia.com/gpu.
func claimNames(pod *corev1.Pod) (names []string) {
	for _, claim := range pod.Spec.ResourceClaims {
		if claim.ResourceClaimName != nil {
			names = append(names, *claim.ResourceClaimName)
		}
	}
	for _, claim := range pod.Status.ResourceClaimStatuses {
		if claim.ResourceClaimName != nil {
			names = append(names, *claim.ResourceClaimName)
		}
	}
	if claim := pod.Status.ExtendedResourceClaimStatus; claim != nil {
		names = append(names, claim.ResourceClaimName)
	}
	return names
}
