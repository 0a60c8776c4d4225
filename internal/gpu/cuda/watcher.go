package cuda

import (
	"cmp"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	spinTime    = 50 * time.Microsecond
	maxSpinners = 2
	maxNap      = 100 * time.Microsecond
	napPerQueue = 5 * time.Microsecond // a few times what polling one costs
)

// A polled event wakes its own waiters when poll finds it done or closed.
type polled interface{ poll() (done bool) }

// A watcher polls a device's awaited events from one goroutine, which lives
// only while there are any. A queue finishes in order, so however many wait on
// it, a round asks only about its oldest event.
type watcher struct {
	spinners atomic.Int32
	polling  sync.WaitGroup

	mu      sync.Mutex
	arrived []watched
	running bool
}

type watched struct {
	event  polled
	queue  any
	number uint64 // rises along the queue
}

// watch sees to it that the event is polled until it is done. The caller spins
// briefly first, because most waits are shorter than a sleep.
func (w *watcher) watch(event polled, queue any, number uint64) {
	if event.poll() || w.spin(event) {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.arrived = append(w.arrived, watched{event, queue, number})
	if !w.running {
		w.running = true
		w.polling.Go(w.run)
	}
}

func (w *watcher) spin(event polled) (done bool) {
	defer w.spinners.Add(-1)
	if w.spinners.Add(1) > maxSpinners {
		return false
	}
	for start := time.Now(); !done && time.Since(start) < spinTime; {
		done = event.poll()
	}
	return done
}

func (w *watcher) run() {
	queues := map[any][]watched{}
	var lastArrival time.Time
	for {
		w.mu.Lock()
		arrived := w.arrived
		w.arrived = nil
		w.running = len(arrived)+len(queues) > 0
		w.mu.Unlock()
		if len(arrived)+len(queues) == 0 {
			return
		}
		for _, a := range arrived {
			queues[a.queue], lastArrival = insertInOrder(queues[a.queue], a), time.Now()
		}
		if !pollOldest(queues) {
			// Short waits get short naps, and very many queues still no whole core.
			nap(max(min(time.Since(lastArrival)/32, maxNap), time.Duration(len(queues))*napPerQueue))
		}
	}
}

func insertInOrder(events []watched, e watched) []watched {
	at, found := slices.BinarySearchFunc(events, e, func(a, b watched) int { return cmp.Compare(a.number, b.number) })
	if found {
		return events
	}
	return slices.Insert(events, at, e)
}

// pollOldest drops the events that are done, and reports whether there were any.
func pollOldest(queues map[any][]watched) (progress bool) {
	for queue, events := range queues {
		for len(events) > 0 && events[0].event.poll() {
			events[0], events, progress = watched{}, events[1:], true
		}
		if queues[queue] = events; len(events) == 0 {
			delete(queues, queue)
		}
	}
	return progress
}

// nap sleeps in the kernel, because Go's timers can be a millisecond late.
func nap(d time.Duration) {
	duration := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&duration, nil) // an interrupted nap is only a shorter one
}
