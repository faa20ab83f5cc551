package monitor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/internal/worker"
)

// session is the life of one worker. Each GPU has a lane of its own, so none waits for another.
type session struct {
	monitor *Monitor
	// end ends the session, and kills the worker.
	end   context.CancelCauseFunc
	tasks sync.WaitGroup
	// worked is set once NVML has answered for a GPU, or has said that there is none.
	worked atomic.Bool

	worker *worker.Worker
	driver gpu.Driver
	lanes  []*lane
}

// run returns why the session is over. Its tasks go on until end is called.
func (s *session) run(ctx context.Context) error {
	m := s.monitor
	count, err := s.open(ctx)
	if err != nil {
		return err
	}
	logger := klog.FromContext(ctx)
	logger.V(1).Info("NVML is open", "driverVersion", s.driver.Version, "driverRoot", s.driver.Root.Files.Host, "gpus", count)
	if count == 0 {
		logger.Info("Waiting for the NVIDIA driver to show a GPU", "driverVersion", s.driver.Version)
		s.worked.Store(true)
		m.report(health.Fact{Kind: health.KindBlind, Source: health.SourceProbe, Detail: "the NVIDIA driver shows no GPU"})
	}

	var firstPass sync.WaitGroup
	for index := range count {
		s.lanes = append(s.lanes, newLane(s, index))
	}
	m.session.Store(s)
	for _, l := range s.lanes {
		firstPass.Add(1)
		l.strikes = m.strikes[l.index]
		s.tasks.Go(func() {
			firstPassDone := sync.OnceFunc(firstPass.Done)
			l.sitOut(ctx, firstPassDone)
			l.run(ctx, firstPassDone)
		})
	}
	s.tasks.Go(func() {
		firstPass.Wait()
		if ctx.Err() == nil {
			s.reportUnclaimed()
			m.change(ctx, func(n *state.Node) { n.Settled = true })
		}
	})
	if m.state.Mode() != state.Off {
		s.tasks.Go(func() { s.forwardEvents(ctx) })
	}
	// These may hang, each on its own.
	s.every(ctx, m.config.ProbeInterval, s.checkCount)
	s.every(ctx, 4*m.config.ProbeInterval, s.scout)

	for beat.Wait(ctx, m.config.ProbeInterval) {
		if root, err := m.config.Mounts.FindDriver(); err != nil {
			return err
		} else if root != s.driver.Root {
			return fmt.Errorf("%w: NVML is now %s", errRescan, root.Library)
		}
		s.reportUnclaimed()
	}
	return context.Cause(ctx)
}

func (s *session) open(ctx context.Context) (count int, err error) {
	m := s.monitor
	root, err := m.config.Mounts.FindDriver()
	if err != nil {
		return 0, err
	}
	if s.worker, err = m.launcher.Start(ctx); err != nil {
		return 0, err
	}
	opened, err := patiently(ctx, s, gpu.NoIndex,
		func() (worker.Opened, error) { return s.worker.Open(ctx, root, m.depth()) },
		func(silence health.Fact) {
			if silence.Kind == health.KindHung {
				s.end(errInitHung)
			} else {
				m.report(silence)
			}
		})
	s.driver = opened.Driver
	return opened.Count, err
}

func (m *Monitor) depth() gpu.Depth {
	if m.state.Mode() == state.Off {
		return gpu.Inventory
	}
	return gpu.Events
}

// every runs check until it fails, which ends the session.
func (s *session) every(ctx context.Context, interval time.Duration, check func(context.Context) error) {
	s.tasks.Go(func() {
		for beat.Wait(ctx, interval) {
			if err := check(ctx); err != nil {
				s.end(err)
			}
		}
	})
}

func (s *session) checkCount(ctx context.Context) error {
	count, err := s.worker.Count(ctx)
	if err == nil && count != len(s.lanes) {
		return fmt.Errorf("%w: NVML shows %d GPUs, not %d", errRescan, count, len(s.lanes))
	}
	if classOf(err) == gpu.Stale {
		return err
	}
	return nil // The lanes tell what any other error means.
}

// scout asks a second, short-lived worker whether a GPU is back that the first cannot reach.
// NVML may show it only to a new process, and restarting this one to find out would lose events.
func (s *session) scout(ctx context.Context) error {
	m := s.monitor
	var answering []string
	for _, l := range s.lanes {
		switch view := l.view(); {
		case view.waiting:
			return nil // The scout would hang or crash too.
		case view.trouble.Kind == "":
			answering = append(answering, view.subject.UUID)
		}
	}
	if len(answering) > 0 && len(answering) >= max(len(s.lanes), len(m.state.Snapshot().GPUs)) {
		return nil
	}

	ctx, cancel := context.WithTimeout(ctx, m.config.HangTimeout)
	defer cancel()
	// A scout that fails has nothing to tell.
	if scout, err := m.launcher.Start(ctx); err == nil {
		opened, _ := scout.Open(ctx, s.driver.Root, min(m.depth(), gpu.Readings))
		for index := range opened.Count {
			if g, err := scout.Describe(ctx, index); err == nil && !slices.Contains(answering, g.UUID) {
				if _, err := scout.Probe(ctx, index); err == nil && !s.answers(g.UUID) {
					return fmt.Errorf("%w: %s answers in a new process", errRescan, g.UUID)
				}
			}
		}
	}
	return nil
}

// answers reports whether a lane gets a verdict on the GPU, which a new worker would not change.
func (s *session) answers(uuid string) bool {
	return slices.ContainsFunc(s.lanes, func(l *lane) bool {
		view := l.view()
		return view.subject.UUID == uuid && (view.trouble.Kind == "" || view.trouble.Kind == health.KindResetRequired)
	})
}

// reportUnclaimed reports on the GPUs that the node should have, and that no lane has identified.
// They are missing, unless a lane that could not identify its GPU has a better explanation.
func (s *session) reportUnclaimed() {
	claimed := map[gpu.Address]bool{}
	fact := health.Fact{Kind: health.KindMissing, Source: health.SourceProbe}
	at, unplaced := time.Now(), false
	for _, l := range s.lanes {
		switch view := l.view(); {
		case view.subject.Address != "":
			claimed[view.subject.Address] = true
			unplaced = unplaced || view.subject.Address == gpu.Address(view.subject.UUID)
		case view.trouble.Kind == "":
			return // It is too early to tell.
		case fact.Kind != health.KindBlind:
			fact = view.trouble
		}
	}
	for _, g := range s.monitor.state.Snapshot().GPUs {
		if !claimed[g.Address] && !g.OffBus {
			fact := fact
			if unplaced && g.Name == "" {
				fact.Kind, fact.Detail = health.KindBlind, "NVML shows a GPU without a PCI address, which may be this one"
			}
			fact.Subject = health.Subject{Address: g.Address, UUID: g.UUID}
			s.monitor.channel.Send(health.Observation{Fact: fact, At: at})
		}
	}
}

// blind reports whether no GPU can be seen through the session. A new one often does better.
func (s *session) blind() bool {
	return !slices.ContainsFunc(s.lanes, func(l *lane) bool {
		view := l.view()
		return view.waiting || view.trouble.Kind != health.KindBlind
	})
}

// lane returns the lane that has identified the GPU at address, or nil.
func (s *session) lane(address gpu.Address) *lane {
	if i := slices.IndexFunc(s.lanes, func(l *lane) bool { return l.view().subject.Address == address }); i >= 0 {
		return s.lanes[i]
	}
	return nil
}

func (s *session) prompt(address gpu.Address) {
	for _, l := range s.lanes {
		if own := l.view().subject.Address; address == "" || own == "" || own == address {
			l.prompt()
		}
	}
}

func (s *session) forwardEvents(ctx context.Context) {
	for {
		events, err := s.worker.Events(ctx)
		if err != nil {
			// The worker is gone. The lanes end the session, once they have reported it.
			s.prompt("")
			return
		}
		for _, event := range events {
			s.forward(ctx, event)
		}
	}
}

func (s *session) forward(ctx context.Context, event gpu.Event) {
	i := slices.IndexFunc(s.lanes, func(l *lane) bool { return l.view().subject.UUID == event.UUID })
	if event.UUID == "" || i < 0 {
		// This is evidence against no GPU in particular, and so against none.
		klog.FromContext(ctx).V(3).Info("Probing every GPU after an event that names none", "type", event.Type, "xid", event.XID)
		s.prompt("")
		return
	}
	fact := health.Fact{Subject: s.lanes[i].view().subject, Source: health.SourceEvent}
	fact.Scope = event.Scope
	switch event.Type {
	case gpu.EventXID:
		fact.Kind, fact.Code = health.KindXID, event.XID
	case gpu.EventSingleBitECC, gpu.EventSingleBitECCStorm:
		fact.Kind = health.KindSingleBitECC
	case gpu.EventDoubleBitECC, gpu.EventRetirementFailure, gpu.EventFatalPoison:
		// The event has no data. Whether the error was contained is for an XID or the probe to say.
		fact.Kind = health.KindMemoryError
	default:
		s.lanes[i].prompt()
		return
	}
	s.monitor.channel.Send(health.Observation{Fact: fact, At: time.Now(), Count: event.Count})
}

func classOf(err error) gpu.ErrorClass {
	if cause, ok := errors.AsType[*gpu.Error](err); ok {
		return cause.Class
	}
	return gpu.Blind
}
