package cli

import (
	"strings"
	"testing"

	"github.com/gpuward/gpuward/internal/control"
)

func TestDriversTextCannotSteerTheTerminal(t *testing.T) {
	var out strings.Builder
	err := printGPUs(&out, []control.GPU{{Name: "gpu-0", Product: "H100\x1b[2J\tx\nforged"}})
	if got := out.String(); err != nil || !strings.Contains(got, "H100?[2J?x?forged") || strings.Count(got, "\n") != 2 {
		t.Errorf("error %v, table:\n%s", err, got)
	}
}
