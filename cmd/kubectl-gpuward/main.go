// Kubectl-gpuward is the kubectl plugin that shows which GPUs have failed and why, and acts on them.
package main

import (
	"os"

	"github.com/gpuward/gpuward/internal/kubectl"
)

func main() { os.Exit(kubectl.Main()) }
