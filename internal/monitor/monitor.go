// Package monitor finds the node's GPUs and judges their health.
//
// Four sources report observations on a [health.Channel]: NVML's events, NVML probes, the kernel
// log and sysfs. One loop judges them, and gives the result to the health file and to
// [state.DeviceState]. That loop alone touches the node's state, and it never calls NVML.
package monitor

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gpuward/gpuward/internal/beat"
	"github.com/gpuward/gpuward/internal/checkpoint"
	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/host"
	"github.com/gpuward/gpuward/internal/state"
	"github.com/gpuward/gpuward/internal/worker"
)

// Config configures a [Monitor].
type Config struct {
	Mounts     host.Mounts
	Sysfs      host.Sysfs
	Procfs     host.Procfs
	KernelLog  string
	DynamicMIG bool

	Overrides     health.Overrides
	WaitForFabric bool
	ProbeInterval time.Duration
	// HangTimeout is how long NVML may be silent before that fences.
	HangTimeout time.Duration
	// DriverGrace is how long NVML may be unusable before that fences every GPU.
	DriverGrace   time.Duration
	RecoveryDelay time.Duration
	// Evict has a fatal fault evict the pods that use the GPU.
	Evict bool

	Dir checkpoint.Dir
	// ReadOnly starts from the saved state and never changes it.
	ReadOnly bool
}

// lateAfter is when a call makes health Unknown. Healthy GPUs have been seen to take 10 s.
func (c Config) lateAfter() time.Duration { return c.HangTimeout / 6 }

// Counters counts what leaves no trace in the state.
type Counters interface {
	CountXID(device string, xid int, source health.Source, count int)
	CountFence(device string, kind health.Kind)
	CountWorkerRestart()
	CountDamagedFile()
}

// Monitor keeps a [state.DeviceState] true to the hardware.
type Monitor struct {
	config   Config
	policy   health.Policy
	state    *state.DeviceState
	counters Counters

	channel *health.Channel
	changes chan func()

	launcher worker.Launcher
	session  atomic.Pointer[session]

	// strikes belongs to superviseNVML, which hands it from one session to the next.
	strikes map[int]int

	// These belong to the loop.
	node    state.Node
	store   *store
	journal journal
	// unsaved is set while node may hold a verdict that a restart would not find again.
	unsaved bool
	// tendAt is when a commit is due, or a drill, a wait or the maintenance next runs out, or zero.
	tendAt time.Time
}

// New returns a Monitor that has started nothing.
func New(config Config, devices *state.DeviceState, counters Counters) *Monitor {
	return &Monitor{
		config: config,
		policy: health.Policy{
			Overrides:     config.Overrides,
			WaitForFabric: config.WaitForFabric,
			Settle:        config.ProbeInterval / 2,
			Sustained:     6 * config.ProbeInterval,
			RecoveryDelay: config.RecoveryDelay,
		},
		state:    devices,
		counters: counters,
		channel:  health.NewChannel(),
		changes:  make(chan func()),
		store:    newStore(config.Dir, config.ReadOnly),
	}
}

// Load reads the saved verdicts and names. It must be called before Run.
func (m *Monitor) Load(ctx context.Context) error {
	bootID, err := m.config.Procfs.BootID()
	if err != nil {
		return err
	}
	m.node = m.store.load(ctx, bootID, m.counters)
	m.node.DynamicMIG, m.node.Evict = m.config.DynamicMIG, m.config.Evict
	for i := range m.node.Slots {
		m.node.Slots[i].Health = m.policy.Review(m.node.Slots[i].Health)
	}
	m.commit(ctx)
	return nil
}

// Run monitors until ctx ends. No failure of a source ends it.
func (m *Monitor) Run(ctx context.Context) {
	kernel := &kernelReader{monitor: m, cursor: m.store.cursor}
	var sources sync.WaitGroup
	defer sources.Wait()
	sources.Go(func() {
		// What these two know must be judged before NVML makes any GPU available.
		m.scanBus(ctx)
		if m.state.Mode() != state.Off {
			kernel.read(ctx)
			sources.Go(func() { kernel.run(ctx) })
		}
		sources.Go(func() { m.superviseNVML(ctx) })
		for beat.Wait(ctx, m.config.ProbeInterval) {
			m.scanBus(ctx)
		}
	})
	sources.Go(func() { m.store.syncNames(ctx, m.state) })
	m.loop(ctx)
}

func (m *Monitor) loop(ctx context.Context) {
	// One slow GPU must not keep the others from being published.
	settle := time.NewTimer(m.config.lateAfter())
	defer settle.Stop()
	flush := time.NewTicker(time.Minute)
	defer flush.Stop()
	for {
		var tend <-chan time.Time
		if !m.tendAt.IsZero() {
			tend = time.After(time.Until(m.tendAt))
		}
		select {
		case <-tend:
			m.commit(ctx)
		case batch := <-m.channel.Batches():
			m.receive(ctx, batch)
		case change := <-m.changes:
			change()
		case <-settle.C:
			m.node.Settled = true
			m.commit(ctx)
		case <-flush.C:
			m.store.save(ctx, &m.node, everything)
		case <-ctx.Done():
			m.judgeUnread(ctx)
			m.store.save(ctx, &m.node, everything)
			return
		}
	}
}

// change has the loop run f, after it has judged all that was sent before. It reports whether f
// has run and its result is in the state, which fails only if ctx ends.
func (m *Monitor) change(ctx context.Context, f func(*state.Node)) bool {
	done := make(chan struct{})
	select {
	case <-ctx.Done():
		return false
	case m.changes <- func() {
		defer close(done)
		m.judgeUnread(ctx)
		m.noticeReboot(ctx)
		f(&m.node)
		m.commit(ctx)
	}:
		<-done
		return true
	}
}

// report sends a fact that was seen just now.
func (m *Monitor) report(fact health.Fact) {
	m.channel.Send(health.Observation{Fact: fact, At: time.Now()})
}

// prompt has the GPU at address probed soon, or every GPU if address is empty.
func (m *Monitor) prompt(address gpu.Address) {
	if s := m.session.Load(); s != nil {
		s.prompt(address)
	}
}

// Inherit judges XIDs that another plugin had seen, and returns when the verdicts are in the state.
func (m *Monitor) Inherit(ctx context.Context, subject health.Subject, xid int) {
	m.report(health.Fact{Subject: subject, Kind: health.KindXID, Code: xid, Source: health.SourceTakeOver})
	m.change(ctx, func(*state.Node) {})
	m.prompt(subject.Address)
}

// sleep returns after d, or when ctx ends.
func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
}
