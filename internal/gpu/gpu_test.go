package gpu_test

import (
	"testing"

	"github.com/gpuward/gpuward/internal/gpu"
)

func TestEverySpellingOfAnAddressIsTheSame(t *testing.T) {
	for text, want := range map[string]gpu.Address{
		"0000:4d:00.0": "0000:4d:00.0", "00000000:4D:00.0": "0000:4d:00.0", "0000:4d:00": "0000:4d:00.0",
		"0001000A:01:00.3": "1000a:01:00.3", "4d:00.0": "", "0000:4d:00.8": "", "0000:4d:00.0/..": "", "": "",
	} {
		if got, ok := gpu.ParseAddress(text); got != want || ok != (want != "") {
			t.Errorf("%q: got %q, %t, want %q", text, got, ok, want)
		}
	}
}

func TestScopesOverlapOnlyIfOneContainsTheOther(t *testing.T) {
	gi := func(id int) gpu.Scope { return gpu.Scope{Level: gpu.GPUInstance, GI: id} }
	ci := func(gi, id int) gpu.Scope { return gpu.Scope{Level: gpu.ComputeInstance, GI: gi, CI: id} }
	for _, c := range []struct {
		a, b gpu.Scope
		want bool
	}{
		{gpu.Scope{}, ci(1, 2), true}, {gi(1), ci(1, 2), true}, {ci(1, 2), ci(1, 2), true},
		{gi(0), gi(1), false}, {gi(0), ci(1, 0), false}, {ci(1, 0), ci(1, 2), false}, {ci(0, 2), ci(1, 2), false},
	} {
		if c.a.Overlaps(c.b) != c.want || c.b.Overlaps(c.a) != c.want {
			t.Errorf("%s and %s: want %t", c.a, c.b, c.want)
		}
	}
}
