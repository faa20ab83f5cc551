package integration

import (
	"debug/elf"
	"slices"
	"strings"
	"testing"

	"github.com/gpuward/gpuward/test/sim"
)

// One call of a method by its name, as net/rpc and text/template make, has the linker keep every
// exported method. That is a third of the binary, and of the plugin's memory.
func TestBinaryHasNoMethodsThatItNeverCalls(t *testing.T) {
	t.Parallel()
	binary, err := elf.Open(suite.NewNode(t, sim.Config{GPUs: 1}).Launch().Binary())
	noError(t, err)
	defer binary.Close()
	symbols, err := binary.Symbols()
	noError(t, err)
	for method, want := range map[string]bool{"(*DeviceState).Snapshot": true, "(*deployments).UpdateScale": false} {
		got := slices.ContainsFunc(symbols, func(s elf.Symbol) bool { return strings.HasSuffix(s.Name, method) })
		if got != want {
			t.Errorf("the binary has %s: %t, want %t; -ldflags=-dumpdep marks the cause <ReflectMethod>", method, got, want)
		}
	}
}
