package sim

import (
	"container/heap"
	"iter"
	"math/bits"
	"math/rand/v2"
	"time"
)

// epoch is when every simulation begins.
var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// A kernel runs everything on one thread, one step at a time, in an order that only its seed decides.
// A task is a coroutine, so code that blocks runs unchanged: blocking hands control back to the kernel.
type kernel struct {
	random *rand.Rand
	now    time.Duration
	events eventQueue
	serial uint64
	// current is the task that runs, or nil in a step that must not block.
	current *task
	spare   []*task
	// tasks counts those that have begun and not ended.
	tasks int
	steps int64
	spins int
	// history is a hash of every step, and of whatever has been noted.
	history uint64
}

// An event is a step that is due. It is also a sched.Timer.
type event struct {
	process *process
	due     time.Duration
	serial  uint64
	// index is its place in the queue, or -1.
	index int
	// deferred is set while it waits for its process to continue.
	deferred bool
	// elapsed says that it ends a wait for the clock, and so comes sooner if that leaps.
	elapsed bool
	step    func()
}

type eventQueue []*event

func (q eventQueue) Len() int { return len(q) }

func (q eventQueue) Less(i, j int) bool {
	return q[i].due < q[j].due || q[i].due == q[j].due && q[i].serial < q[j].serial
}

func (q eventQueue) Swap(i, j int) {
	q[i], q[j] = q[j], q[i]
	q[i].index, q[j].index = i, j
}

func (q *eventQueue) Push(e any) {
	e.(*event).index = len(*q)
	*q = append(*q, e.(*event))
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q, last.index = (*q)[:len(*q)-1], -1
	return last
}

// forever is a delay that is never to pass, and that no sum overflows with.
const forever = 100 * 365 * 24 * time.Hour

func (e *event) Reset(delay time.Duration) (wasPending bool) {
	k := e.process.kernel
	wasPending = e.Stop()
	if delay < forever {
		k.serial++
		e.due, e.serial = k.now+max(delay, 0), k.serial
		heap.Push(&k.events, e)
	}
	return wasPending
}

func (e *event) Stop() (wasPending bool) {
	wasPending, e.deferred = e.index >= 0 || e.deferred, false
	if e.index >= 0 {
		heap.Remove(&e.process.events, e.index)
	}
	return wasPending
}

func (k *kernel) note(value uint64) {
	k.history = bits.RotateLeft64(k.history^value, 23) * 0x9e3779b97f4a7c15
}

// upTo returns a random time below limit.
func (k *kernel) upTo(limit time.Duration) time.Duration {
	return time.Duration(k.random.Int64N(int64(limit)))
}

// oneIn is true once in n calls.
func (k *kernel) oneIn(n int) bool { return k.random.IntN(n) == 0 }

func pick[T any](k *kernel, choices ...T) T { return choices[k.random.IntN(len(choices))] }

// jitter shuffles steps that could run at the same time.
func (k *kernel) jitter() time.Duration { return k.upTo(20 * time.Microsecond) }

// step runs the next event, and reports whether there was one.
func (k *kernel) step() bool {
	if len(k.events) == 0 {
		return false
	}
	e := heap.Pop(&k.events).(*event)
	k.now = max(k.now, e.due)
	if p := e.process; p.stopped {
		e.deferred, p.deferred = true, append(p.deferred, e)
		return true
	}
	k.steps, k.spins = k.steps+1, 0
	k.note(uint64(k.now) ^ e.serial<<40)
	e.step()
	e.process.wakeWaiters()
	return true
}

type task struct {
	wakeUp event
	body   func()
	resume func() (struct{}, bool)
	stop   func()
	yield  func(struct{}) bool
}

// start runs body as a task until it first blocks. Coroutines are reused, since their stacks have grown already.
func (k *kernel) start(body func()) {
	if len(k.spare) == 0 {
		t := new(task)
		t.wakeUp = event{index: -1, step: func() { k.run(t) }}
		t.resume, t.stop = iter.Pull(func(yield func(struct{}) bool) {
			for t.yield = yield; ; {
				t.body()
				k.tasks--
				if k.spare = append(k.spare, t); !yield(struct{}{}) {
					return
				}
			}
		})
		k.spare = append(k.spare, t)
	}
	t := k.spare[len(k.spare)-1]
	k.spare, t.body = k.spare[:len(k.spare)-1], body
	k.tasks++
	k.run(t)
}

func (k *kernel) run(t *task) {
	k.current = t
	t.resume()
	k.current = nil
}

// halt ends the coroutines that have no task.
func (k *kernel) halt() {
	for _, t := range k.spare {
		t.stop()
	}
}
