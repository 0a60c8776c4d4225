package cuda

import (
	"sync/atomic"
	"testing"
	"time"
)

// A countedEvent is done once its queue's progress reaches its number.
type countedEvent struct {
	number   uint64
	progress *atomic.Uint64
	polls    atomic.Int64
	seenDone atomic.Bool
}

func (e *countedEvent) poll() bool {
	e.polls.Add(1)
	e.seenDone.Store(e.progress.Load() >= e.number)
	return e.seenDone.Load()
}

func TestWatcherPollsOnlyTheOldestOfAQueue(t *testing.T) {
	var w watcher
	var stuck, moving atomic.Uint64
	events := make([]*countedEvent, 200)
	for i := range events {
		events[i] = &countedEvent{number: uint64(len(events) - i), progress: &stuck} // awaited newest first
		w.watch(events[i], &stuck, events[i].number)
	}
	other := &countedEvent{number: 500, progress: &moving}
	w.watch(other, &moving, other.number)
	moving.Store(500)
	for !other.seenDone.Load() {
		time.Sleep(time.Millisecond)
	}

	before := events[0].polls.Load()
	time.Sleep(10 * time.Millisecond)
	if polls := events[0].polls.Load() - before; polls != 0 {
		t.Errorf("the newest event was polled %d times while older ones were pending", polls)
	}
	stuck.Store(uint64(len(events)))
	w.polling.Wait()
	for _, e := range events {
		if !e.seenDone.Load() {
			t.Fatalf("event %d was dropped before it was done", e.number)
		}
	}
}
