package monitor

import (
	"context"

	"k8s.io/apimachinery/pkg/util/wait"

	"github.com/gpuward/gpuward/internal/gpu"
	"github.com/gpuward/gpuward/internal/health"
)

// A crash in NVML ends the calls for every GPU, and does not say which one caused it. So a lane gets
// a strike for each session in a row that died under its check, and starts later for each strike.
// The lanes that are not to blame soon get their answer in first, and only the culprit stays back.

// score notes how a check ended.
func (l *lane) score(ctx context.Context, err error) {
	if err != nil && (ctx.Err() != nil || classOf(err) == gpu.Stale) {
		l.strikes++
	} else {
		l.strikes = 0
	}
}

// sitOut waits out the lane's strikes, and calls skipped first if there is a wait.
func (l *lane) sitOut(ctx context.Context, skipped func()) {
	if l.strikes < 2 {
		return
	}
	l.report(health.Fact{Kind: health.KindBlind, Source: health.SourceProbe, Detail: "NVML crashes when it is asked about this GPU"}, true)
	skipped()
	const doublings = 5 // Up to 16 probe intervals, with the jitter.
	sleep(ctx, wait.Jitter(l.session.monitor.config.ProbeInterval/4<<min(l.strikes-2, doublings), 1))
}

// strikes returns what the next session inherits, by index. The lanes must have stopped.
func (s *session) strikes(cause error) map[int]int {
	strikes := map[int]int{}
	if classOf(cause) == gpu.Stale {
		for _, l := range s.lanes {
			strikes[l.index] = l.strikes
		}
	}
	return strikes
}
