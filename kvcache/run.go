package kvcache

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
)

// A job streams through a window of leases: a quarter of the arena, up to this.
// The bytes are those that it moves, which may be a small slice of what its leases pin.
// A load by layer has no limit in bytes but the quarter, since it needs all its chunks at once.
const (
	maxWindowBytes = 1 << 30
	maxWindowParts = proto.MaxBatch
)

// gatherTime is how long a load by layer keeps granted parts back for the sake of its others.
// It must not wait for them all: they may be waiting for the budget that these leases take.
const gatherTime = time.Millisecond

type taskState uint8

const (
	waiting taskState = iota
	requested
	moving
	finished
)

// A task is one lease's work: a slice of one part of one of the job's items.
type task struct {
	*slice
	item  int
	state taskState
	// provisional says that if the part is not found, the item will be looked for in other splits.
	provisional bool
}

// A run is the state of one job, which only the job's goroutine touches.
type run struct {
	*Job
	ctx   context.Context
	port  *port
	link  *link
	pins  *pins
	tasks []task
	// firstLease is the number of the first task's lease. The others follow.
	firstLease uint64
	// unsettled counts what a load's progress waits for that is no task yet: its items, and later the provisional tasks that failed.
	unsettled int
	// Each task in the window has one reply on its way at most, so sending never blocks.
	replies chan reply
	endings []proto.Ending
	// granted has the parts that are to go to the mover together, by the time that gathered fires.
	granted  []partmover.Part
	gathered <-chan time.Time

	next, windowParts        int
	unanswered               int
	pinnedBytes, windowBytes int64
	patience                 *time.Timer
	stages                   stages
}

// A reply is the owner's answer for a task or, if grant.Lease is 0, the mover's.
type reply struct {
	task  int
	grant proto.Grant
	move  partmover.Result
}

// stages is a job's time by stage. All but queued are summed over parts and threads.
type stages struct {
	began                           time.Time
	queued, pack, dma, checksum, io time.Duration
	bytes                           int64
}

func (p *port) run(ctx context.Context, job *Job) {
	c := p.cache
	r := &run{Job: job, ctx: ctx, port: p, unsettled: len(job.items), stages: stages{began: time.Now()}}
	defer r.log()
	var err error
	if r.link, r.pins, err = p.acquire(); err != nil {
		r.plan(r.ownTasks(false))
		r.abort(err)
		return
	}
	defer r.link.users.Done()
	defer context.AfterFunc(r.link.life, func() { job.cancel(context.Cause(r.link.life)) })()
	r.patience = time.AfterFunc(c.timeout, func() {
		job.cancel(fmt.Errorf("no progress for %v: %w", c.timeout, context.DeadlineExceeded))
	})
	defer r.patience.Stop()

	tasks := r.firstTasks()
	if job.options.After != nil {
		if err := job.options.After.Wait(ctx); err != nil {
			job.cancel(fmt.Errorf("waiting for the job's event: %w", err))
		}
	}
	if r.stream(tasks); r.unsettled > 0 {
		r.stream(r.secondTasks())
	}
}

func (r *run) plan(tasks []task) {
	count := uint64(len(tasks))
	r.tasks, r.next, r.firstLease = tasks, 0, r.port.cache.numbers.Add(count)-count+1
	r.replies = make(chan reply, min(count, maxWindowParts))
	if !r.store {
		r.progress.Adjust(len(tasks) - r.unsettled)
	}
	r.unsettled = 0
}

// stream returns once all the tasks have finished.
func (r *run) stream(tasks []task) {
	r.plan(tasks)
	ctx, ended := r.ctx, r.ctx.Done()
	for r.next < len(tasks) || r.windowParts > 0 {
		if ctx.Err() == nil {
			r.request()
		}
		select {
		case first := <-r.replies:
			for r.handle(first); len(r.replies) > 0; {
				r.handle(<-r.replies)
			}
			r.patience.Reset(r.port.cache.timeout)
		case <-r.gathered:
			r.submit()
		case <-ended:
			// Moves under way still have to come back: they may be touching the caller's blocks.
			ended = nil
			r.abort(context.Cause(ctx))
		}
		if r.unanswered == 0 {
			r.submit()
		}
		r.endLeases()
	}
}

// request asks for as many leases as the window has room for.
func (r *run) request() {
	batch := proto.Batch{Store: r.store, Wait: r.options.Wait, Node: r.port.device.Info().NUMANode, Job: r.number, Label: r.worker.namespace.label}
	now := time.Now()
	batch.Submitted, batch.TTL, batch.Saves = now.UnixNano()-int64(now.Sub(r.submitted)), r.options.TTL, r.options.Saves/time.Duration(max(len(r.tasks), 1))
	for limit := r.link.Caps().RAMBytes / 4; r.next < len(r.tasks) && r.windowParts < maxWindowParts; r.next++ {
		t := &r.tasks[r.next]
		item := &r.items[t.item]
		partBytes, movedBytes := t.rowBytes*int64(item.rows), t.movedRowBytes*int64(item.rows)
		if r.windowParts > 0 && (r.pinnedBytes+partBytes > limit || !r.options.ByLayer && r.windowBytes+movedBytes > maxWindowBytes) {
			break
		}
		tokens := uint32(0)
		if r.store && t.tile.Layers > 0 {
			tokens = uint32(item.rows)
		}
		shelf := t.shelf
		t.state, shelf.Tenant = requested, r.options.Tenant
		r.unanswered++
		r.windowParts++
		r.pinnedBytes, r.windowBytes = r.pinnedBytes+partBytes, r.windowBytes+movedBytes
		batch.Requests = append(batch.Requests, proto.Request{
			Lease: r.firstLease + uint64(r.next), Part: proto.Part{Shelf: shelf, Key: item.key, Rank: t.rank}, Parent: item.parent, Bytes: partBytes,
			Tokens: tokens,
		})
	}
	if len(batch.Requests) == 0 {
		return
	}
	// A withdrawn request may be answered after these have been replaced.
	replies, firstLease := r.replies, r.firstLease
	err := r.link.Begin(batch, func(g proto.Grant) { replies <- reply{task: int(g.Lease - firstLease), grant: g} })
	if err != nil {
		r.cancel(err)
	}
}

func (r *run) handle(reply reply) {
	i, grant := reply.task, reply.grant
	result := &r.results[r.tasks[i].item]
	switch {
	case grant.Lease == 0:
		r.stages.pack += reply.move.Kernels
		r.stages.dma += reply.move.DMA
		r.finishLease(i, reply.move)
	case r.tasks[i].state != requested:
		// The request was withdrawn, which ends the lease too.
	case grant.Err != nil || grant.Extents == nil:
		result.note(grant.Tier)
		r.finish(i, grant.Err)
	default:
		result.note(grant.Tier)
		r.stages.io += grant.Read.IO
		r.stages.checksum += grant.Read.Checksum
		if err := r.move(i, grant); err != nil {
			r.finishLease(i, partmover.Result{Err: err})
		}
	}
}

func (r *run) move(i int, grant proto.Grant) error {
	t := &r.tasks[i]
	item := &r.items[t.item]
	extents, err := r.pins.memory(r.ctx, grant.Extents)
	if err != nil {
		return err
	}
	t.state = moving
	r.unanswered--
	r.granted = append(r.granted, partmover.Part{
		Group: t.moved, Rows: item.rows, First: item.first, Blocks: item.blocks, Host: extents, Form: grant.Form,
		Done: func(result partmover.Result) { r.replies <- reply{task: i, move: result} },
	})
	if !r.options.ByLayer {
		r.submit()
	} else if r.gathered == nil {
		r.gathered = time.After(gatherTime)
	}
	return nil
}

// submit hands the granted parts to the mover.
func (r *run) submit() {
	if len(r.granted) == 0 {
		return
	}
	if r.stages.queued == 0 {
		r.stages.queued = time.Since(r.stages.began)
	}
	if r.store {
		r.port.mover.Store(r.ctx, r.granted...)
	} else {
		r.port.mover.Load(r.ctx, r.progress, r.granted...)
	}
	r.granted, r.gathered = r.granted[:0], nil
}

func (r *run) finishLease(i int, move partmover.Result) {
	err, damaged := move.Err, errors.Is(move.Err, slabs.ErrDamaged)
	if damaged {
		err = fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	t, ending := &r.tasks[i], proto.Ending{Lease: r.firstLease + uint64(i), Moved: err == nil, Form: move.Form, Damaged: damaged}
	item := &r.items[t.item]
	if t.movedRowBytes < t.rowBytes {
		ending.SliceBytes = t.movedRowBytes * int64(item.rows)
	}
	if r.endings = append(r.endings, ending); err == nil {
		blockRows := r.worker.groups[item.group].blockRows
		r.stages.bytes += t.movedRowBytes * int64(min(len(item.blocks)*blockRows, item.rows-item.first*blockRows))
	}
	r.finish(i, err)
}

func (r *run) finish(i int, err error) {
	t := &r.tasks[i]
	if rows := int64(r.items[t.item].rows); t.state != waiting {
		r.windowParts--
		r.pinnedBytes, r.windowBytes = r.pinnedBytes-t.rowBytes*rows, r.windowBytes-t.movedRowBytes*rows
	}
	if t.state == requested {
		r.unanswered--
	}
	switch {
	case t.state == moving || r.store:
	case t.provisional && errors.Is(err, ErrNotFound):
		r.unsettled++
	default:
		r.progress.Skip()
	}
	t.state = finished
	if result := &r.results[t.item]; err != nil && result.Err == nil {
		*result = Result{Err: err}
	}
}

// note keeps the slowest tier of a chunk's parts, unless one has failed.
func (r *Result) note(tier Tier) {
	if r.Err == nil {
		r.Tier = max(r.Tier, tier)
	}
}

// abort fails every task that is not being moved.
func (r *run) abort(cause error) {
	for i := range r.tasks {
		switch r.tasks[i].state {
		case waiting:
			r.finish(i, cause)
		case requested:
			r.finishLease(i, partmover.Result{Err: cause})
		}
	}
	r.next = len(r.tasks)
}

// endLeases hands finished leases back. A store counts only once the owner has heard of it.
func (r *run) endLeases() {
	if len(r.endings) == 0 {
		return
	}
	if err := r.link.End(r.ctx, r.endings); err != nil {
		r.cancel(err)
		for _, ending := range r.endings {
			if r.store && ending.Moved {
				r.results[r.tasks[ending.Lease-r.firstLease].item] = Result{Err: err}
			}
		}
	} else if r.store {
		r.link.unflushed.Store(true)
	}
	r.endings = r.endings[:0]
}

func (r *run) log() {
	log := r.port.cache.log
	if !log.Enabled(r.ctx, slog.LevelDebug) {
		return
	}
	kind, failed, s := "load", 0, r.stages
	if r.store {
		kind = "store"
	}
	for _, result := range r.results {
		if result.Err != nil {
			failed++
		}
	}
	log.Debug(kind, "job", r.number, "chunks", len(r.results), "failed", failed, "bytes", s.bytes, "total", time.Since(s.began),
		"queued", s.queued, "pack", s.pack, "dma", s.dma, "checksum", s.checksum, "io", s.io)
}
