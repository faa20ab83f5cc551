package harness

import (
	"testing"
	"time"
)

// Patience is how long the harness waits for anything. It allows for an overloaded machine: a test
// of a time limit checks the duration that a wait returns.
const Patience = time.Minute

const pollInterval = 50 * time.Millisecond

// Eventually waits until the condition holds, and returns how long that took. The description
// completes "waiting until".
func Eventually(t testing.TB, description string, condition func() bool) time.Duration {
	t.Helper()
	start := time.Now()
	for !condition() {
		if time.Since(start) > Patience {
			t.Fatalf("gave up after %v of waiting until %s", Patience, description)
		}
		time.Sleep(pollInterval)
	}
	return time.Since(start)
}

// Consistently checks that the condition holds throughout the period. It samples: to see every
// change to the slices, use [Node.Record].
func Consistently(t testing.TB, period time.Duration, description string, condition func() bool) {
	t.Helper()
	start := time.Now()
	for condition() {
		if time.Since(start) > period {
			return
		}
		time.Sleep(pollInterval)
	}
	t.Fatalf("after %v it was not true that %s", time.Since(start).Round(time.Millisecond), description)
}
