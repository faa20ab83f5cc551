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
		time.Sleep(min(5*time.Millisecond+time.Since(start)/2, pollInterval))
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

// Within checks a time limit. The attempt causes a fault and returns how long the recovery took.
// An overloaded machine can make any one attempt late, so the test fails only if three in a row
// are. A timer or a backoff that is too long makes them all late.
func Within(t testing.TB, limit time.Duration, attempt func() time.Duration) {
	t.Helper()
	var took []time.Duration
	for range 3 {
		if took = append(took, attempt()); took[len(took)-1] <= limit {
			return
		}
	}
	t.Fatalf("it took %v, and the limit is %v", took, limit)
}
