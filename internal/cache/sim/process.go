package sim

import (
	"container/heap"
	"context"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
)

// A process is a sched.Scheduler whose steps can be stopped together, and whose clock is its own.
// Its tasks share channels only with each other; other processes reach it through pipes.
type process struct {
	*kernel
	leapt    time.Duration
	stopped  bool
	deferred []*event
	waiters  []*waiter
}

var _ sched.Scheduler = (*process)(nil)

// maxSpins bounds the waits within one step that are over at once. Time stands still in a step, so a busy loop would never end.
const maxSpins = 1_000_000

type waiter struct {
	task  *task
	ctx   context.Context
	ready <-chan struct{}
	err   error
}

func (p *process) Now() time.Time { return epoch.Add(p.now + p.leapt) }
func (p *process) Uint64() uint64 { return p.random.Uint64() }
func (p *process) Yield()         { p.sleep(p.jitter()) }

// soon schedules a step that does not block.
func (p *process) soon(delay time.Duration, step func()) *event {
	e := &event{process: p, index: -1, step: step}
	e.Reset(delay)
	return e
}

func (p *process) Go(task func()) { p.soon(p.jitter(), func() { p.start(task) }) }

func (p *process) AfterFunc(delay time.Duration, task func()) sched.Timer {
	e := p.soon(delay, func() { p.start(task) })
	e.elapsed = true
	return e
}

func (p *process) WithTimeout(parent context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	e := p.soon(timeout, func() { cancel(context.DeadlineExceeded) })
	e.elapsed = true
	return ctx, func() {
		e.Stop()
		cancel(nil)
	}
}

func (w *waiter) over() bool {
	select {
	case <-w.ready:
		return true
	default:
	}
	if w.ctx.Err() != nil {
		w.err = context.Cause(w.ctx)
	}
	return w.err != nil
}

func (p *process) Await(ctx context.Context, ready <-chan struct{}) error {
	w := &waiter{task: p.current, ctx: ctx, ready: ready}
	if !w.over() {
		p.waiters = append(p.waiters, w)
		w.task.yield(struct{}{})
	} else if p.spins++; p.spins > maxSpins {
		panic("a task spins without ever waiting")
	}
	return w.err
}

func (p *process) wakeWaiters() {
	p.waiters = slices.DeleteFunc(p.waiters, func(w *waiter) bool {
		over := w.over()
		if over {
			p.wake(w.task, p.jitter())
		}
		return over
	})
}

func (p *process) wake(t *task, delay time.Duration) {
	t.wakeUp.process = p
	t.wakeUp.Reset(delay)
}

// sleep is for what takes time, whatever the process's clock says.
func (p *process) sleep(duration time.Duration) {
	t := p.current
	p.wake(t, duration)
	t.yield(struct{}{})
}

// stop is SIGSTOP.
func (p *process) stop() { p.stopped = true }

// proceed is SIGCONT. All that has fallen due meanwhile runs in any order.
func (p *process) proceed() {
	p.stopped = false
	for _, e := range p.deferred {
		if e.deferred {
			e.Reset(p.jitter())
		}
	}
	p.deferred = nil
}

// leap moves the process's clock ahead, so that its timers fire before its I/O has had the time.
func (p *process) leap(by time.Duration) {
	p.leapt += by
	for _, e := range p.events {
		if e.process == p && e.elapsed {
			e.due -= by
		}
	}
	heap.Init(&p.events)
}

// A pipe carries messages to a process, in order. Each is a step there.
type pipe struct {
	to    *process
	link  *link
	queue []func()
}

// A link is the network between two processes. Its zero value is a healthy one.
type link struct {
	latency  time.Duration
	cutUntil time.Duration
}

func (p *pipe) send(message func()) {
	if p.queue = append(p.queue, message); len(p.queue) == 1 {
		p.to.soon(p.link.latency+p.to.jitter(), p.deliver)
	}
}

func (p *pipe) deliver() {
	if wait := p.link.cutUntil - p.to.now; wait > 0 {
		p.to.soon(wait, p.deliver)
		return
	}
	p.queue[0]()
	if p.queue = p.queue[1:]; len(p.queue) > 0 {
		p.to.soon(p.to.jitter(), p.deliver)
	}
}
