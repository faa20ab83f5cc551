package health

import (
	"cmp"
	"maps"
	"slices"
	"sync"
)

// Channel carries observations to the judge. No buffer of single events is large enough for a
// burst, so its buffer is one [Batch] that senders merge into.
type Channel struct {
	// mu keeps a second sender from filling the buffer while the first holds the batch.
	mu      sync.Mutex
	batches chan *Batch
}

// Batch is everything that was sent since the last receive.
type Batch struct {
	observations map[Fact]Observation
	// Cursor, if set, is the first kernel log record that this and earlier batches do not cover.
	Cursor *uint64
}

// NewChannel returns an empty Channel.
func NewChannel() *Channel {
	return &Channel{batches: make(chan *Batch, 1)}
}

// Batches returns the receiving end. A received batch belongs to the receiver.
func (c *Channel) Batches() <-chan *Batch { return c.batches }

// Send adds observations to the unread batch. It never blocks and never drops: a repeated fact
// only raises a count, so a storm on one GPU cannot crowd out a fault on another.
func (c *Channel) Send(observations ...Observation) { c.send(nil, observations) }

// SendUpTo is like Send for observations that cover the kernel log up to cursor.
func (c *Channel) SendUpTo(cursor uint64, observations ...Observation) { c.send(&cursor, observations) }

func (c *Channel) send(cursor *uint64, observations []Observation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	var batch *Batch
	select {
	case batch = <-c.batches:
	default:
		batch = &Batch{observations: map[Fact]Observation{}}
	}
	batch.Cursor = cmp.Or(cursor, batch.Cursor)
	for _, o := range observations {
		earlier := batch.observations[o.Fact]
		o.Count = max(o.Count, 1) + earlier.Count
		o.At = latest(o.At, earlier.At)
		batch.observations[o.Fact] = o
	}
	c.batches <- batch
}

// Observations returns the batch's content, oldest first.
func (b *Batch) Observations() []Observation {
	return slices.SortedFunc(maps.Values(b.observations), func(x, y Observation) int { return x.At.Compare(y.At) })
}
