package monitor

import (
	"os"
	"reflect"
	"testing"
	"testing/synctest"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

type damageCounter struct {
	Counters
	files int
}

func (c *damageCounter) CountDamagedFile() { c.files++ }

// savedNode sets all that must outlive the process.
func savedNode() state.Node {
	at := func(second int64) time.Time { return time.Unix(1_700_000_000+second, 123) }
	return state.Node{
		BootID:      "boot-1",
		Maintenance: state.Maintenance{Until: at(1), GPUs: map[gpu.Address]time.Time{"0000:4d:00.0": at(2)}},
		Slots: []state.Slot{{
			Address: "0000:4d:00.0", Name: "gpu-3", UUID: "GPU-a", Product: "NVIDIA H100", Identified: true, Serial: "1650",
			Past: []state.PastFault{{Fault: health.Fault{Kind: health.KindDriverGone, Detail: "not loaded", Since: at(8)}, Ended: at(9)}},
			Orders: state.Orders{
				Holds:  []state.Hold{{Name: "drill", ID: "a", Kind: health.KindDrill, Reason: "why", By: "who", Duration: time.Minute, Since: at(10), Expired: true}},
				Clear:  []string{"b"},
				Window: state.Window{ID: "c", Duration: time.Hour, Done: true, Ended: at(11), Expired: true},
			},
			Health: health.Record{HasAction: true, Returns: 2, LastReturn: at(3), Faults: []health.Fault{
				{
					Kind: health.KindXID, Code: 95, Scope: gpu.Scope{Level: gpu.ComputeInstance, GI: 7, CI: 1}, Source: health.SourceKernelLog,
					Fences: true, Fatal: true, Since: at(4), LastSeen: at(5), Count: 9, Raised: true, Vanished: true, Repaired: true, PassingSince: at(6),
					Renewed: at(7),
				},
				{Kind: health.KindXID, Scope: gpu.Scope{Level: gpu.GPUInstance}, Raised: true},
				{Kind: health.KindXID, Scope: gpu.Scope{Level: gpu.ComputeInstance}, Vanished: true},
				{Kind: "from-a-later-release", Fences: true},
			}},
		}},
	}
}

func TestHealthFileLosesNothing(t *testing.T) {
	want, dir := savedNode(), checkpoint.Dir(t.TempDir())
	for field, value := range reflect.ValueOf(want.Slots[0].Health.Faults[0]).Fields() {
		// Only the node's own faults have a detail, and they are seen afresh at each start.
		if value.IsZero() && field.Name != "Detail" {
			t.Errorf("savedNode does not set Fault.%s", field.Name)
		}
	}
	first := newStore(dir, false)
	first.cursor = new(uint64(812))
	first.save(t.Context(), &want, essentials)

	restarted := newStore(dir, false)
	got := restarted.load(t.Context(), "boot-1", &damageCounter{})
	if diff := cmp.Diff(want, got, cmpopts.IgnoreUnexported(health.Record{}), cmpopts.EquateEmpty()); diff != "" {
		t.Errorf("(-want +got):\n%s", diff)
	}
	if diff := cmp.Diff(new(uint64(812)), restarted.cursor); diff != "" {
		t.Errorf("cursor (-want +got):\n%s", diff)
	}
}

func TestClockSetBackDoesNotDelayEvidence(t *testing.T) {
	node, now := savedNode(), time.Unix(1_600_000_000, 0)
	r := nodeFromFile(fileFromNode(&node, nil, everything), now).Slots[0].Health
	if f := r.Faults[0]; f.LastSeen.After(now) || f.PassingSince.After(now) || r.LastReturn.After(now) {
		t.Errorf("times after %s: %+v", now, r)
	}
}

func TestUnusableHealthFileKeepsNamesAndRereadsTheKernelLog(t *testing.T) {
	for content, mustStay := range map[string]bool{"garbage": false, `{"version":2}`: true} {
		dir, counter := checkpoint.Dir(t.TempDir()), &damageCounter{}
		if err := dir.SaveNames(checkpoint.Names{Devices: map[string]string{"0000:4d:00.0": "gpu-3"}}); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(dir.Path("health.json"), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
		s := newStore(dir, false)
		node := s.load(t.Context(), "boot-1", counter)
		s.save(t.Context(), &node, everything)
		if name := node.Slot("0000:4d:00.0").Name; name != "gpu-3" || counter.files != 1 || !cmp.Equal(s.cursor, new(uint64)) {
			t.Errorf("%s: name %q, %d files counted, cursor %v", content, name, counter.files, s.cursor)
		}
		if now, err := os.ReadFile(dir.Path("health.json")); err != nil || (string(now) == content) != mustStay {
			t.Errorf("%s: the file now has %q, error %v", content, now, err)
		}
	}
}

func TestAStuckDiskHoldsUpOneVerdictAndLosesNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		node, s := savedNode(), newStore("", false)
		unstuck := make(chan struct{})
		var last checkpoint.Health
		s.write = func(file checkpoint.Health) error {
			<-unstuck
			last = file
			return nil
		}
		began := time.Now()
		s.save(t.Context(), &node, essentials)
		node.BootID = "later"
		s.save(t.Context(), &node, essentials)
		if waited := time.Since(began); waited != writePatience {
			t.Errorf("two saves took %s, want %s", waited, writePatience)
		}

		close(unstuck)
		synctest.Wait()
		if s.save(t.Context(), &node, essentials); last.BootID != "later" {
			t.Errorf("the file is of boot %q, want the latest state", last.BootID)
		}
	})
}
