//go:build e2e

package e2e

import (
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"strings"
	"testing"
	"text/template"

	corev1 "k8s.io/api/core/v1"
	resourcev1 "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/gpuward/gpuward/pkg/api"
)

// writeNvidiaState replaces the plugin's files by those that NVIDIA's would have for a claim on gpu-0.
func (n *node) writeNvidiaState(claim *resourcev1.ResourceClaim) {
	n.Helper()
	status, err := json.Marshal(claim.Status)
	n.must(err)
	bootID, err := os.ReadFile(simulatorRoot + "/proc/sys/kernel/random/boot_id")
	n.must(err)
	fields := map[string]string{
		"UID":    string(claim.UID),
		"UUID":   n.attribute("gpu-0", api.AttributeUUID),
		"Status": string(status),
		"BootID": strings.TrimSpace(string(bootID)),
	}
	n.must(os.RemoveAll(stateDir))
	n.must(os.Mkdir(stateDir, 0o750))
	for path, source := range map[string]string{stateDir + "/checkpoint.json": "checkpoint.json.tmpl", cdiSpecPath(claim.UID): "cdi.yaml.tmpl"} {
		parsed, err := template.ParseFiles("testdata/" + source)
		n.must(err)
		var content bytes.Buffer
		n.must(parsed.Execute(&content, fields))
		n.must(os.WriteFile(path, content.Bytes(), 0o600))
	}
}

// writeNvidiaSlice turns the node's slice into one that NVIDIA's plugin would have published.
func (n *node) writeNvidiaSlice(taints map[string]resourcev1.DeviceTaint) {
	n.Helper()
	slice, err := n.slice()
	n.must(err)
	for i, device := range slice.Spec.Devices {
		delete(device.Attributes, api.AttributeHealth)
		delete(device.Attributes, api.AttributeIndex)
		if taint, ok := taints[device.Name]; ok {
			taint.Effect = resourcev1.DeviceTaintEffectNoSchedule
			slice.Spec.Devices[i].Taints = []resourcev1.DeviceTaint{taint}
		}
	}
	_, err = n.client.ResourceV1().ResourceSlices().Update(n.ctx, slice, metav1.UpdateOptions{})
	n.must(err)
}

func TestTakeOverFromNvidiaNeedsNoDrain(t *testing.T) {
	n := healthyNode(t)
	t.Cleanup(n.reboot)
	pod := n.start("gpu-0")
	claim := n.claim(pod)
	n.withoutPlugin(func() {
		n.writeNvidiaState(claim)
		n.writeNvidiaSlice(map[string]resourcev1.DeviceTaint{
			"gpu-1": {Key: api.TaintXID, Value: "48"},
			"gpu-2": {Key: api.TaintXID, Value: "94"},
			"gpu-3": {Key: api.TaintGPULost},
		})
	})
	n.awaitPlugin()

	// Of the three taints, only the double-bit error stands. An older cluster kept none of them.
	if n.atLeast(taintsAndPodHealth) {
		n.awaitFenced("gpu-1")
	} else {
		n.awaitFenced()
	}
	n.checkUndisturbed(pod)

	// A restarted container is not prepared again: it needs the same CDI ID, and the hook.
	// The command can lose its connection as the container ends; the restart is what counts.
	_, _ = n.try("kubectl", "exec", pod.Name, "--", "sh", "-c", "kill 1")
	n.checkSeesOnlyItsGPUs(n.awaitPod(pod, func(pod *corev1.Pod) error {
		if pod.Status.ContainerStatuses[0].RestartCount == 0 {
			return errors.New("the container has not restarted")
		}
		return ready(pod)
	}))

	n.remove(pod)
	n.must(absent(cdiSpecPath(claim.UID)))
	n.start("gpu-0")
}
