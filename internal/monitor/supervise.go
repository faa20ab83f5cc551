package monitor

import (
	"context"
	"errors"
	"math"
	"math/bits"
	"time"

	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/internal/health"
	"github.com/gpuward/gpuward/internal/state"
)

// triesToSettle is how often NVML must fail at the start before GPUs are published as absent. One
// failed call must not take good GPUs out of the slices that the last run left.
const triesToSettle = 3

var (
	// errRescan ends a session that works, since only a new process sees what has changed.
	errRescan      = errors.New("the GPUs or the driver have changed")
	errMaintenance = errors.New(state.ClosedForMaintenance)
	errInitHung    = errors.New("NVML does not answer while it starts")
)

// superviseNVML keeps one NVML session running, except during maintenance.
func (m *Monitor) superviseNVML(ctx context.Context) {
	logger := klog.FromContext(ctx)
	fresh := wait.Backoff{Duration: m.config.ProbeInterval / 50, Factor: 2, Jitter: 0.2, Steps: math.MaxInt, Cap: m.config.ProbeInterval}
	backoff, lastWorked := fresh, time.Now()
	var attempts uint
	var lastFailure string
	for ctx.Err() == nil {
		if m.awaitMaintenanceEnd(ctx) {
			backoff, lastWorked = fresh, time.Now()
		}
		started := time.Now()
		worked, err := m.runSession(ctx)
		if ctx.Err() != nil || errors.Is(err, errMaintenance) {
			continue
		}
		if worked {
			lastWorked = time.Now()
			m.counters.CountWorkerRestart()
			if time.Since(started) > 2*m.config.ProbeInterval {
				backoff, attempts = fresh, 0
			}
		}

		attempts++
		if errors.Is(err, errRescan) {
			logger.Info("Reopening NVML", "reason", err)
		} else {
			if bits.OnesCount(attempts) == 1 || !worked && err.Error() != lastFailure {
				logger.Error(err, "NVML is unavailable, and will be tried again", "attempts", attempts)
			}
			lastFailure = err.Error()
			m.reportNoNVML(err, errors.Is(err, errInitHung) || time.Since(lastWorked) >= m.config.DriverGrace)
			m.change(ctx, func(n *state.Node) { n.Settled = n.Settled || attempts >= triesToSettle })
		}
		sleep(ctx, backoff.Step())
	}
}

// reportNoNVML makes every GPU Unknown or, if the driver is taken for gone, Unhealthy.
func (m *Monitor) reportNoNVML(err error, gone bool) {
	m.report(health.Fact{Kind: health.KindBlind, Source: health.SourceProbe, Detail: err.Error()})
	if gone {
		m.report(health.Fact{Kind: health.KindDriverGone, Source: health.SourceProbe, Detail: err.Error()})
	}
}

// runSession runs one worker until it is of no more use. It returns why, and whether NVML worked.
func (m *Monitor) runSession(ctx context.Context) (worked bool, err error) {
	if m.state.Snapshot().Maintenance.Active() {
		return false, errMaintenance
	}

	ctx, end := context.WithCancelCause(ctx)
	s := &session{monitor: m, end: end}
	s.tasks.Go(func() {
		if _, err := m.state.Await(ctx, func(s *state.Snapshot) bool { return s.Maintenance.Active() }); err == nil {
			end(errMaintenance)
		}
	})
	end(s.run(ctx))
	m.session.Store(nil)
	s.tasks.Wait()
	m.strikes = s.strikes(context.Cause(ctx))
	for _, g := range m.state.Snapshot().GPUs {
		m.forgetUsage(g.Address)
	}
	return s.worked.Load(), context.Cause(ctx)
}
