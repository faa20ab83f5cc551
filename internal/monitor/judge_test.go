package monitor

import (
	"context"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/go-logr/logr"

	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/host"
	"github.com/gpuward/gpuward/internal/state"
)

const judgedGPU, otherGPU = "0000:4d:00.0", "0000:5e:00.0"

type noCounters struct{ Counters }

func (noCounters) CountXID(string, int, health.Source, int) {}
func (noCounters) CountFence(string, health.Kind)           {}

// judging is a monitor's loop, without its sources, on a node with two good GPUs.
type judging struct {
	*Monitor
	saves chan save
}

// save counts the faults in one write of the health file, and those that were shown when it began.
type save struct{ saved, shown int }

func startJudging(t *testing.T, cursor *uint64) judging {
	ctx, stop := context.WithCancel(logr.NewContext(t.Context(), logr.Discard()))
	dir := t.TempDir()
	config := Config{Dir: checkpoint.Dir(dir), Procfs: host.Procfs(filepath.Join(dir, "proc")), HangTimeout: time.Hour}
	j := judging{New(config, state.New(state.Enforce), noCounters{}), make(chan save, 10)}
	j.node.Slots = []state.Slot{{Address: judgedGPU, Name: "gpu-0", UUID: "GPU-a"}, {Address: otherGPU, Name: "gpu-1", UUID: "GPU-b"}}
	j.store.cursor = cursor
	j.commit(ctx)
	j.store.write = func(file checkpoint.Health) error {
		j.saves <- save{len(nodeFromFile(file, time.Now()).Slots[0].Health.Faults), j.shown()}
		return nil
	}
	go j.loop(ctx)
	t.Cleanup(stop)
	return j
}

// shown counts the faults of the first GPU.
func (j judging) shown() int { return len(j.state.Snapshot().GPUs[0].Status.Faults) }

func (j judging) send(source health.Source, xid int) { j.sendFor(judgedGPU, source, xid) }

func (j judging) sendFor(address gpu.Address, source health.Source, xid int) {
	j.report(health.Fact{Subject: health.Subject{Address: address}, Kind: health.KindXID, Code: xid, Source: source})
	synctest.Wait()
}

func TestVerdictIsShownBeforeItIsSavedOnlyIfARestartWouldFindItAgain(t *testing.T) {
	for name, tc := range map[string]struct {
		source     health.Source
		cursor     *uint64
		shownFirst bool
	}{
		"an NVML event":                       {health.SourceEvent, new(uint64(7)), false},
		"the kernel log":                      {health.SourceKernelLog, new(uint64(7)), true},
		"the kernel log, with no place in it": {health.SourceKernelLog, nil, false},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				j, began := startJudging(t, tc.cursor), time.Now()
				if j.send(tc.source, 79); !j.state.Snapshot().GPUs[0].Fenced() {
					t.Error("the GPU is not fenced at once")
				}
				s := <-j.saves
				if shownFirst := s.shown > 0; shownFirst != tc.shownFirst || s.saved != 1 || time.Since(began) > state.HeadStart {
					t.Errorf("after %s, %d faults were saved while %d were shown", time.Since(began), s.saved, s.shown)
				}
			})
		})
	}
}

func TestFurtherErrorOfAFencedGPUWaitsOnlyForTheHeadStart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := startJudging(t, nil)
		j.send(health.SourceEvent, 79)
		<-j.saves
		if j.send(health.SourceEvent, 48); j.shown() != 1 {
			t.Errorf("%d faults are shown while the first is being published", j.shown())
		}
		time.Sleep(state.HeadStart)
		synctest.Wait()
		if s := <-j.saves; j.shown() != 2 || s.saved != 2 {
			t.Errorf("%d faults are shown and %d saved, want both", j.shown(), s.saved)
		}
	})
}

func TestAnotherGPUsKernelRecordDoesNotShowAnUnsavedEvent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := startJudging(t, new(uint64(7)))
		j.send(health.SourceEvent, 79)
		<-j.saves
		j.send(health.SourceEvent, 48)
		j.sendFor(otherGPU, health.SourceKernelLog, 79)
		if s := <-j.saves; s != (save{saved: 2, shown: 1}) {
			t.Errorf("%d faults were saved while %d were shown", s.saved, s.shown)
		}
	})
}
