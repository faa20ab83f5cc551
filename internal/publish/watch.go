package publish

import (
	"context"
	"sync/atomic"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/klog/v2"

	"github.com/gpuward/gpuward/pkg/api"
)

// listOptions selects the slices of this driver on this node.
func (p *Publisher) listOptions() metav1.ListOptions {
	return metav1.ListOptions{FieldSelector: fields.AndSelectors(
		fields.OneTermEqualSelector(resourceapi.ResourceSliceSelectorDriver, api.DriverName),
		fields.OneTermEqualSelector(resourceapi.ResourceSliceSelectorNodeName, p.config.NodeName),
	).String()}
}

// sliceWatch is one watch request. It only says when to read again, so a missed event costs time
// and never correctness.
type sliceWatch struct {
	started time.Time
	cancel  context.CancelFunc
	// When the watch ends, ended is set and received is closed.
	ended    atomic.Bool
	received chan watch.Event
}

// events returns a channel that blocks for ever if there is no watch.
func (w *sliceWatch) events() <-chan watch.Event {
	if w == nil {
		return nil
	}
	return w.received
}

func (p *Publisher) startWatch(ctx context.Context, resourceVersion string) {
	ctx, cancel := context.WithCancel(ctx)
	w := &sliceWatch{started: time.Now(), cancel: cancel, received: make(chan watch.Event)}
	p.watch = w
	p.watches.Go(func() {
		defer close(w.received)
		defer w.ended.Store(true)
		options := p.listOptions()
		options.ResourceVersion = resourceVersion
		watcher, err := p.config.Slices.Watch(ctx, options)
		if err != nil {
			klog.FromContext(ctx).V(2).Info("Cannot watch ResourceSlices, so only the periodic read finds changes", "err", err)
			return
		}
		defer watcher.Stop()
		for event := range watcher.ResultChan() {
			select {
			case <-ctx.Done():
				return
			case w.received <- event:
			}
		}
	})
}

// watchEnded takes note of a watch that we did not stop.
func (p *Publisher) watchEnded() {
	if time.Since(p.watch.started) > maxRetry {
		p.shortWatches = 0
	}
	p.shortWatches++
	p.stopWatch()
	p.support.checked = time.Time{} // The server may come back with other feature gates.
}

func (p *Publisher) stopWatch() {
	if p.watch != nil {
		p.watch.cancel()
		p.watch = nil
	}
}

// knows reports whether an event tells nothing new, as the echo of our own write does.
func (p *Publisher) knows(event watch.Event) bool {
	slice, ok := event.Object.(*resourceapi.ResourceSlice)
	if !ok {
		return true // An error is followed by the end of the watch.
	}
	stored := p.stored[slice.Name]
	if event.Type == watch.Deleted {
		return stored == nil
	}
	return stored != nil && stored.ResourceVersion == slice.ResourceVersion
}
