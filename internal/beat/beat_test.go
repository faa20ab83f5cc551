package beat

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func TestWorkThatBeganAtDifferentTimesWakesTogether(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const interval = 5 * time.Second
		defer func(was time.Time) { origin = was }(origin)
		origin = time.Now()
		woken := make(chan time.Duration)
		delays := []time.Duration{0, time.Millisecond, 3 * time.Second}
		for _, delay := range delays {
			time.AfterFunc(delay, func() {
				Wait(t.Context(), interval)
				woken <- time.Since(origin)
			})
		}
		for range delays {
			if at := <-woken; at != interval {
				t.Errorf("one woke after %s, want %s", at, interval)
			}
		}

		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		if Wait(ctx, interval) {
			t.Error("a wait outlasted its context")
		}
	})
}
