// Gpuward is a Kubernetes DRA kubelet plugin for NVIDIA GPUs that keeps new work off broken ones.
package main

import (
	"os"

	"github.com/gpuward/gpuward/internal/cli"
)

func main() { os.Exit(cli.Main()) }
