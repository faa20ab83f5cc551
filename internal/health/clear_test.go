package health_test

import (
	"testing"
	"time"

	"github.com/gpuward/gpuward/internal/health"
)

func TestClearingDoesNotCoverAnXIDThatCameAgainLater(t *testing.T) {
	first := time.Unix(1e9, 0)
	xid := health.Fact{Kind: health.KindXID, Code: health.XIDUncontained}
	for after, want := range map[time.Duration]bool{time.Second: true, 2 * time.Minute: false} {
		seen := health.Policy{}.Judge(health.Record{}, health.Observation{Fact: xid, At: first})
		ids := []string{seen.Faults[0].ID()}
		repeated := health.Policy{}.Judge(seen, health.Observation{Fact: xid, At: first.Add(after)})
		cleared, found := repeated.Cleared(ids)
		if found != want || cleared.Faults[0].Repaired != want {
			t.Errorf("with a repeat after %s, the clearing left %+v, want it to apply: %t", after, cleared.Faults[0], want)
		}
		again := health.Policy{}.Judge(cleared, health.Observation{Fact: xid, At: first.Add(after + time.Second)})
		if _, found := again.Cleared(ids); found {
			t.Errorf("with a repeat after %s, the clearing also covers an XID that came after it", after)
		}
	}
}
