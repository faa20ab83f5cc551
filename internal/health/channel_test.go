package health

import (
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"
	"go.uber.org/goleak"
)

func TestChannelNeitherBlocksNorDrops(t *testing.T) {
	const senders, repeats = 16, 2000
	for name, readMeanwhile := range map[string]bool{"nobody reads": false, "a reader races the senders": true} {
		t.Run(name, func(t *testing.T) {
			defer goleak.VerifyNone(t, goleak.IgnoreCurrent())
			channel, want, got := NewChannel(), map[int]int{0: senders * repeats}, map[int]int{}
			var sending sync.WaitGroup
			for sender := 1; sender <= senders; sender++ {
				want[sender] = repeats
				sending.Go(func() {
					for i := range repeats {
						channel.Send(xid(i, 0), xid(i, sender))
					}
				})
			}
			sent := make(chan struct{})
			go func() { sending.Wait(); close(sent) }()
			if !readMeanwhile {
				<-sent
			}
			for done := false; !done || len(channel.Batches()) > 0; {
				select {
				case <-sent:
					done = true
				case batch := <-channel.Batches():
					for _, o := range batch.Observations() {
						got[o.Code] += o.Count
					}
				}
			}
			if diff := cmp.Diff(want, got); diff != "" {
				t.Errorf("counts by code (-want +got):\n%s", diff)
			}
		})
	}
}

func TestBatchMergesRepeatsAndKeepsTheCursor(t *testing.T) {
	counted := func(o Observation, count int) Observation { o.Count = count; return o }
	channel := NewChannel()
	channel.SendUpTo(7, xid(5, 13))
	channel.SendUpTo(9, counted(xid(1, 13), 10))
	channel.Send(xid(3, 79))
	batch := <-channel.Batches()
	if diff := cmp.Diff(history{counted(xid(3, 79), 1), counted(xid(5, 13), 11)}, batch.Observations()); diff != "" {
		t.Errorf("observations (-want +got):\n%s", diff)
	}
	if diff := cmp.Diff(new(uint64(9)), batch.Cursor); diff != "" {
		t.Errorf("cursor (-want +got):\n%s", diff)
	}
}
