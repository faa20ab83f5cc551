package harness

import (
	"errors"
	"os/exec"
	"path/filepath"
	"strings"
)

// KubectlCommand returns "kubectl gpuward" with the arguments, not yet started. It runs as an
// administrator, does not pass through the proxy, and is killed when the test ends.
func (n *Node) KubectlCommand(args ...string) *exec.Cmd {
	cmd := exec.CommandContext(n.t.Context(), filepath.Join(n.cluster.tree.bin, "kubectl-gpuward"), args...)
	cmd.Env = []string{"KUBECONFIG=" + filepath.Join(n.cluster.dir, "kubeconfig"), "HOME=" + n.dir}
	return cmd
}

// Kubectl runs [Node.KubectlCommand].
func (n *Node) Kubectl(args ...string) Result {
	n.t.Helper()
	var stdout, stderr strings.Builder
	cmd := n.KubectlCommand(args...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	if exit, ok := errors.AsType[*exec.ExitError](err); err != nil && (!ok || !exit.Exited()) {
		n.t.Fatalf("kubectl gpuward %q: %v\n%s", args, err, &stderr)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}
