// Package integration tests the real gpuward binary against simulated GPUs, a real API server and a
// real scheduler. Package harness describes the setting.
package integration

import (
	"testing"

	"github.com/gpuward/gpuward/test/harness"
)

var suite harness.Suite

func TestMain(m *testing.M) { suite.Run(m) }
