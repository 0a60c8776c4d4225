package drive

import (
	"container/list"
	"context"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

const (
	// A thread whose read takes slowRead is replaced, so that one stuck file does
	// not stop the rest. At most maxSlowReads threads are added that way.
	slowRead     = 500 * time.Millisecond
	maxSlowReads = 64
	// writerPause is how long a writer gives way to readers before it writes one piece anyway.
	writerPause = 25 * time.Millisecond
)

// readers are the threads that read from one drive. They exist only while there is work.
//
// Parties take turns, and each turn goes to the next step of the party's oldest task. So files finish one after another and
// cross the bus while the next is read, where equal shares would finish them all at the end.
type readers struct {
	scheduler sched.Scheduler
	threads   int

	mu    sync.Mutex
	tasks list.List
	// ready counts the steps that no thread has taken, and starting the threads on their way to one.
	ready, starting int
	running, slow   int
	// turns counts the steps that have been taken.
	turns uint64
	// idle is raised when the last reader leaves.
	idle sched.Signal
}

// A task is a numbered run of steps, which may run side by side.
type task struct {
	step  func(i int) (more int)
	party *party
	place *list.Element
	done  chan struct{}
	// Of steps, those before next have been taken, and active of them are running.
	steps, next, active int
	cancelled           bool
}

// A party is a client that has tasks.
type party struct{ number, lastTurn uint64 }

// partyOf looks among the tasks, which are few. The mutex is held.
func (r *readers) partyOf(number uint64) *party {
	for place := r.tasks.Back(); place != nil; place = place.Prev() {
		if p := place.Value.(*task).party; p.number == number {
			return p
		}
	}
	return &party{number: number}
}

// run calls step(0), and as many further steps as each asks for. It skips those that
// have not begun when ctx ends, but returns only when none is running.
func (r *readers) run(ctx context.Context, party uint64, step func(i int) (more int)) error {
	t := &task{step: step, done: make(chan struct{})}
	r.mu.Lock()
	t.party = r.partyOf(party)
	t.place = r.tasks.PushBack(t)
	r.extend(t, 1)
	r.mu.Unlock()
	if r.scheduler.Await(ctx, t.done) != nil {
		r.mu.Lock()
		r.extend(t, t.next-t.steps)
		t.cancelled = true
		r.mu.Unlock()
		_ = r.scheduler.Await(context.Background(), t.done) // That context never ends.
	}
	return context.Cause(ctx)
}

// extend changes a task's number of steps, and reports whether that has ended it. The mutex is held.
func (r *readers) extend(t *task, more int) (ended bool) {
	if !t.cancelled {
		t.steps += more
		r.ready += more
		r.hire()
	}
	if ended = t.place != nil && t.active == 0 && t.next == t.steps; ended {
		r.tasks.Remove(t.place)
		t.place = nil
		close(t.done)
	}
	return ended
}

func (r *readers) hire() {
	for r.running < r.threads && r.starting < r.ready {
		r.running++
		r.starting++
		r.scheduler.Go(r.work)
	}
}

func (r *readers) work() {
	// dismissed is set when this thread has given its place up, by leaving or by being slow.
	dismissed := false
	timer := r.scheduler.AfterFunc(slowRead, func() {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !dismissed && r.slow < maxSlowReads {
			dismissed = true
			r.slow++
			r.vacate()
		}
	})
	defer timer.Stop()

	r.mu.Lock()
	defer r.mu.Unlock()
	for r.starting--; r.ready > 0 && !dismissed; {
		t, i := r.take()
		r.mu.Unlock()
		timer.Reset(slowRead)
		more := t.step(i)
		r.mu.Lock()
		if t.active--; r.extend(t, more) {
			// Whoever waits for the task runs now, not when a busy core next comes free.
			r.mu.Unlock()
			r.scheduler.Yield()
			r.mu.Lock()
		}
	}
	if dismissed {
		r.slow--
	} else {
		dismissed = true
		r.vacate()
	}
}

// take returns the first step that is ready, of the party whose last turn is longest ago.
func (r *readers) take() (*task, int) {
	var next *task
	for place := r.tasks.Front(); place != nil; place = place.Next() {
		if t := place.Value.(*task); t.next < t.steps && (next == nil || t.party.lastTurn < next.party.lastTurn) {
			next = t
		}
	}
	r.ready--
	r.turns++
	next.party.lastTurn = r.turns
	next.active++
	next.next++
	return next, next.next - 1
}

func (r *readers) vacate() {
	r.running--
	if r.hire(); r.running == 0 {
		r.idle.Raise()
	}
}

// giveWay holds a writer back while anything is being read.
func (r *readers) giveWay() {
	var idle <-chan struct{}
	r.mu.Lock()
	if r.running > 0 {
		idle = r.idle.Next()
	}
	r.mu.Unlock()
	if idle != nil {
		sched.AwaitFor(context.Background(), r.scheduler, idle, writerPause)
	}
}
