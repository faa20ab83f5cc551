package prepare

import (
	"context"
	"sync"
)

// gates lets one caller at a time work on a claim. Without it, a Prepare that the kubelet has
// given up on could finish after the Unprepare, and hold its device for a claim that is gone.
type gates struct {
	mu sync.Mutex
	// inside has, for each claim with a caller inside, a channel that is closed when it leaves.
	inside map[string]chan struct{}
}

// enter waits for the claim's gate. It never admits a caller whose context has ended.
func (g *gates) enter(ctx context.Context, uid string) (leave func(), err error) {
	for ctx.Err() == nil {
		g.mu.Lock()
		left, taken := g.inside[uid]
		if !taken {
			if g.inside == nil {
				g.inside = map[string]chan struct{}{}
			}
			g.inside[uid] = make(chan struct{})
		}
		g.mu.Unlock()
		if !taken {
			return func() { g.leave(uid) }, nil
		}
		select {
		case <-ctx.Done():
		case <-left:
		}
	}
	return nil, ctx.Err()
}

func (g *gates) leave(uid string) {
	g.mu.Lock()
	defer g.mu.Unlock()
	close(g.inside[uid])
	delete(g.inside, uid)
}
