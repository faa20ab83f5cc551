package monitor

import (
	"context"
	"sync/atomic"
	"time"

	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

// lane describes and probes the GPU at one NVML index, with one call in flight at a time.
type lane struct {
	session  *session
	index    int
	prompted chan struct{}
	jobs     chan job
	stopped  chan struct{}
	latest   atomic.Pointer[laneView]

	// card is the GPU's description, or nil if it needs a new one.
	card *gpu.GPU
	// strikes counts the checks in a row that the worker did not survive.
	strikes int
}

// laneView is what a lane lets others see.
type laneView struct {
	// subject is zero until the GPU is identified.
	subject health.Subject
	// trouble is zero unless the last call failed, or this one is late.
	trouble health.Fact
	// waiting is set while a call is late, or is put off because it may crash.
	waiting bool
}

func newLane(s *session, index int) *lane {
	l := &lane{session: s, index: index, prompted: make(chan struct{}, 1), jobs: make(chan job), stopped: make(chan struct{})}
	l.latest.Store(&laneView{})
	return l
}

func (l *lane) view() laneView { return *l.latest.Load() }

func (l *lane) prompt() {
	select {
	case l.prompted <- struct{}{}:
	default:
	}
}

func (l *lane) run(ctx context.Context, firstPassDone func()) {
	defer close(l.stopped)
	defer firstPassDone()
	interval := l.session.monitor.config.ProbeInterval
	var eagerUntil time.Time
	for tries := 1; ctx.Err() == nil; tries++ {
		err := l.check(ctx)
		if err != nil && (classOf(err) == gpu.Stale || l.session.blind()) {
			l.session.end(err)
		}

		// A storm of events must not become a storm of probes.
		minGap, next := interval/25, interval
		if l.card == nil && classOf(err) == gpu.Blind && tries < triesToSettle {
			l.rest(ctx, minGap, nil)
			continue
		}
		firstPassDone()
		if time.Now().Before(eagerUntil) {
			next = interval / 5
		}
		checked := time.Now()
		if l.rest(ctx, beat.Next(next), l.prompted) {
			eagerUntil = time.Now().Add(interval) // The recovery action lags behind the event.
		}
		l.rest(ctx, minGap-time.Since(checked), nil)
	}
}

// rest does the jobs that arrive until the time is over, and reports whether a prompt cut it short.
func (l *lane) rest(ctx context.Context, d time.Duration, prompted <-chan struct{}) bool {
	for over := time.After(d); ; {
		select {
		case <-ctx.Done():
			return false
		case <-over:
			return false
		case <-prompted:
			return true
		case j := <-l.jobs:
			j.done <- j.change(ctx, l)
		}
	}
}

// check probes the GPU. A GPU is made available only after its first probe has been sent, so that
// a fault from before the start is in the first slice.
func (l *lane) check(ctx context.Context) (err error) {
	if ctx.Err() != nil {
		return ctx.Err()
	}
	defer func() { l.score(ctx, err) }()
	s, m := l.session, l.session.monitor
	if l.card == nil {
		if err := l.describe(ctx); err != nil {
			return err
		}
	}
	subject, began := l.view().subject, time.Now()
	probe, err := patiently(ctx, s, l.index, func() (gpu.Probe, error) { return s.worker.Probe(ctx, l.index) }, l.late)
	if err != nil {
		if ctx.Err() == nil {
			// A probe that fails, or even crashes the worker, makes the GPU Unknown but not unusable.
			l.report(troubleOf(err), false)
			g, _ := m.state.Snapshot().GPU(subject.Address)
			l.offer(ctx, g.Unwatched)
		}
		return err
	}
	l.latest.Store(&laneView{subject: subject})
	fact := health.Fact{Subject: subject, Kind: health.KindProbe, Source: health.SourceProbe, Reading: probe.Reading}
	if probe.Unwatched != "" && !probe.Reading.HasAction && m.state.Snapshot().NoKernelLog != "" {
		fact.Detail = "neither NVML events, nor the recovery action, nor the kernel log can be read"
	}
	m.channel.Send(health.Observation{Fact: fact, At: began})
	m.state.NoteUsage(subject.Address, probe.Usage, began)

	if probe.Outdated {
		if err := l.describe(ctx); err != nil {
			return err
		}
	}
	l.offer(ctx, probe.Unwatched)
	return nil
}

func (l *lane) describe(ctx context.Context) error {
	s, m := l.session, l.session.monitor
	l.card = nil
	g, err := patiently(ctx, s, l.index, func() (gpu.GPU, error) { return s.worker.Describe(ctx, l.index) }, l.late)
	if err != nil {
		if ctx.Err() == nil {
			l.report(troubleOf(err), false)
		}
		return err
	}
	s.worked.Store(true)
	m.config.Sysfs.Locate(&g)
	m.change(ctx, func(n *state.Node) {
		slot, replaced := n.Identify(g)
		g.Address = slot.Address
		logger := klog.FromContext(ctx).WithValues("device", slot.Name, "uuid", g.UUID, "pci", g.Address)
		if replaced != "" {
			logger.Info("GPU replaced", "oldUUID", replaced)
		} else if slot.Card == nil {
			logger.Info("GPU found", "product", g.Product, "minor", g.Minor, "migDevices", len(g.Instances), "driverVersion", s.driver.Version)
		}
		l.card = &g
		l.latest.Store(&laneView{subject: health.Subject{Address: g.Address, UUID: g.UUID}})
	})
	return ctx.Err()
}

// offer gives the slot the GPU's description, which lets it be published and prepared.
func (l *lane) offer(ctx context.Context, unwatched string) {
	m := l.session.monitor
	if g, found := m.state.Snapshot().GPU(l.card.Address); found && g.Card == l.card && g.Unwatched == unwatched {
		return
	}
	m.change(ctx, func(n *state.Node) {
		if slot := n.Slot(l.card.Address); slot.UUID == l.card.UUID {
			slot.Card, slot.Unwatched, n.Driver = l.card, unwatched, l.session.driver
		}
		for i, other := range n.Slots {
			// A description from before the driver was reloaded would now name this GPU's device node.
			if other.Card != nil && other.Card.Minor == l.card.Minor && l.session.lane(other.Address) == nil {
				n.Slots[i].Card = nil
			}
		}
	})
}

func (l *lane) late(silence health.Fact) { l.report(silence, true) }

func troubleOf(err error) health.Fact {
	switch classOf(err) {
	case gpu.Lost:
		return health.Fact{Kind: health.KindLost, Source: health.SourceProbe}
	case gpu.ResetRequired:
		return health.Fact{Kind: health.KindResetRequired, Source: health.SourceProbe}
	default:
		return health.Fact{Kind: health.KindBlind, Source: health.SourceProbe, Detail: err.Error()}
	}
}

func (l *lane) report(trouble health.Fact, waiting bool) {
	m, subject := l.session.monitor, l.view().subject
	l.latest.Store(&laneView{subject, trouble, waiting})
	if subject.Address != "" {
		trouble.Subject = subject
		m.report(trouble)
		m.forgetUsage(subject.Address)
	}
}

func (m *Monitor) forgetUsage(address gpu.Address) {
	m.state.NoteUsage(address, gpu.Usage{}, time.Now())
}

// patiently makes a call to the worker, and waits for as long as it takes: a second call would
// only get stuck behind it. Meanwhile it reports how bad NVML's silence has become.
func patiently[T any](ctx context.Context, s *session, index int, call func() (T, error), onSilence func(health.Fact)) (value T, err error) {
	config := s.monitor.config
	done := make(chan struct{})
	go func() {
		defer close(done)
		value, err = call()
	}()
	answered, step := time.Now(), config.lateAfter()/5
	for {
		select {
		case <-done:
			return value, err
		case <-time.After(step):
		}
		askCtx, cancel := context.WithTimeout(ctx, step)
		if silence, err := s.worker.Silence(askCtx, index); err == nil {
			answered = time.Now().Add(-silence)
		}
		cancel()
		switch silence := time.Since(answered); {
		case ctx.Err() != nil:
		case silence >= config.HangTimeout:
			onSilence(health.Fact{Kind: health.KindHung, Source: health.SourceProbe})
		case silence >= config.lateAfter():
			onSilence(health.Fact{Kind: health.KindBlind, Source: health.SourceProbe, Detail: "NVML is slow to answer"})
		}
	}
}
