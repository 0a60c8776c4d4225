package drive

import (
	"container/list"
	"context"
	"runtime"
	"sync"
	"time"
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
// Each takes the next step of the oldest task. So files finish one after another and
// cross the bus while the next is read, where equal shares would finish them all at the end.
type readers struct {
	threads int

	mu    sync.Mutex
	tasks list.List
	// ready counts the steps that no thread has taken, and starting the threads on their way to one.
	ready, starting int
	running, slow   int
	// idle is nil unless a writer waits. It is closed when the last reader leaves.
	idle chan struct{}
}

// A task is a numbered run of steps, which may run side by side.
type task struct {
	step  func(i int) (more int)
	place *list.Element
	done  chan struct{}
	// Of steps, those before next have been taken, and active of them are running.
	steps, next, active int
	cancelled           bool
}

// run calls step(0), and as many further steps as each asks for. It skips those that
// have not begun when ctx ends, but returns only when none is running.
func (r *readers) run(ctx context.Context, step func(i int) (more int)) error {
	t := &task{step: step, done: make(chan struct{})}
	r.mu.Lock()
	t.place = r.tasks.PushBack(t)
	r.extend(t, 1)
	r.mu.Unlock()
	select {
	case <-t.done:
	case <-ctx.Done():
		r.mu.Lock()
		r.extend(t, t.next-t.steps)
		t.cancelled = true
		r.mu.Unlock()
		<-t.done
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
		go r.work()
	}
}

func (r *readers) work() {
	// dismissed is set when this thread has given its place up, by leaving or by being slow.
	dismissed := false
	timer := time.AfterFunc(slowRead, func() {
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
			runtime.Gosched()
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

// take returns the first step that is ready. Those it passes over are running, so they are few.
func (r *readers) take() (*task, int) {
	for place := r.tasks.Front(); ; place = place.Next() {
		if t := place.Value.(*task); t.next < t.steps {
			r.ready--
			t.active++
			t.next++
			return t, t.next - 1
		}
	}
}

func (r *readers) vacate() {
	r.running--
	if r.hire(); r.running == 0 && r.idle != nil {
		close(r.idle)
		r.idle = nil
	}
}

// giveWay holds a writer back while anything is being read.
func (r *readers) giveWay() {
	r.mu.Lock()
	if r.running > 0 && r.idle == nil {
		r.idle = make(chan struct{})
	}
	idle := r.idle
	r.mu.Unlock()
	if idle != nil {
		select {
		case <-idle:
		case <-time.After(writerPause):
		}
	}
}
