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
// A load by layer has no limit in bytes but the quarter, since it needs all its chunks at once.
const (
	maxWindowBytes = 1 << 30
	maxWindowParts = proto.MaxBatch
)

// gatherTime is how long a load by layer keeps granted parts back for the sake of its others.
// It must not wait for them all: they may be waiting for the budget that these leases take.
const gatherTime = time.Millisecond

type itemState uint8

const (
	waiting itemState = iota
	requested
	moving
	finished
)

// A run is the state of one job, which only the job's goroutine touches.
type run struct {
	*Job
	ctx  context.Context
	port *port
	link *link
	pins *pins
	// firstLease is the number of the first item's lease. The others follow.
	firstLease uint64
	states     []itemState
	// Each item in the window has one reply on its way at most, so sending never blocks.
	replies chan reply
	endings []proto.Ending
	// granted has the parts that are to go to the mover together, by the time that gathered fires.
	granted  []partmover.Part
	gathered <-chan time.Time

	next, windowParts int
	unanswered        int
	windowBytes       int64
	stages            stages
}

// A reply is the owner's answer for an item or, if grant.Lease is 0, the mover's.
type reply struct {
	item  int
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
	c, count := p.cache, len(job.items)
	r := &run{
		Job: job, ctx: ctx, port: p, stages: stages{began: time.Now()},
		firstLease: c.numbers.Add(uint64(count)) - uint64(count) + 1,
		states:     make([]itemState, count),
		replies:    make(chan reply, min(count, maxWindowParts)),
	}
	defer r.log()
	var err error
	if r.link, r.pins, err = p.acquire(); err != nil {
		r.abort(err)
		return
	}
	defer r.link.users.Done()
	defer context.AfterFunc(r.link.life, func() { job.cancel(context.Cause(r.link.life)) })()
	patience := time.AfterFunc(c.timeout, func() {
		job.cancel(fmt.Errorf("no progress for %v: %w", c.timeout, context.DeadlineExceeded))
	})
	defer patience.Stop()

	if job.options.After != nil {
		if err := job.options.After.Wait(ctx); err != nil {
			job.cancel(fmt.Errorf("waiting for the job's event: %w", err))
		}
	}
	ended := ctx.Done()
	for r.next < count || r.windowParts > 0 {
		if ctx.Err() == nil {
			r.request()
		}
		select {
		case first := <-r.replies:
			for r.handle(first); len(r.replies) > 0; {
				r.handle(<-r.replies)
			}
			patience.Reset(c.timeout)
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
	limit := r.link.Caps().RAMBytes / 4
	if !r.options.ByLayer {
		limit = min(limit, maxWindowBytes)
	}
	batch := proto.Batch{Store: r.store, Wait: r.options.Wait, Node: r.port.device.Info().NUMANode, Job: r.number, Label: r.worker.label}
	for ; r.next < len(r.states) && r.windowParts < maxWindowParts; r.next++ {
		item := &r.items[r.next]
		if r.windowParts > 0 && r.windowBytes+item.group.partBytes > limit {
			break
		}
		r.states[r.next] = requested
		r.unanswered++
		r.windowParts++
		r.windowBytes += item.group.partBytes
		batch.Requests = append(batch.Requests, proto.Request{
			Lease: r.firstLease + uint64(r.next), Part: item.part, Parent: item.parent, Bytes: item.group.partBytes,
		})
	}
	if len(batch.Requests) == 0 {
		return
	}
	err := r.link.Begin(batch, func(g proto.Grant) { r.replies <- reply{item: int(g.Lease - r.firstLease), grant: g} })
	if err != nil {
		r.cancel(err)
	}
}

func (r *run) handle(reply reply) {
	i, grant := reply.item, reply.grant
	switch {
	case grant.Lease == 0:
		r.stages.pack += reply.move.Kernels
		r.stages.dma += reply.move.DMA
		r.finishLease(i, reply.move)
	case r.states[i] != requested:
		// The request was withdrawn, which ends the lease too.
	case grant.Err != nil || grant.Extents == nil:
		r.results[i].Tier = grant.Tier
		r.finish(i, grant.Err)
	default:
		r.results[i].Tier = grant.Tier
		r.stages.io += grant.Read.IO
		r.stages.checksum += grant.Read.Checksum
		if err := r.move(i, grant); err != nil {
			r.finishLease(i, partmover.Result{Err: err})
		}
	}
}

func (r *run) move(i int, grant proto.Grant) error {
	item := &r.items[i]
	extents, err := r.pins.memory(r.ctx, grant.Extents)
	if err != nil {
		return err
	}
	r.states[i] = moving
	r.unanswered--
	r.granted = append(r.granted, partmover.Part{
		Group: item.group.moved, First: item.first, Blocks: item.blocks, Host: extents, Form: grant.Form,
		Done: func(result partmover.Result) { r.replies <- reply{item: i, move: result} },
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
	r.endings = append(r.endings, proto.Ending{Lease: r.firstLease + uint64(i), Moved: err == nil, Form: move.Form, Damaged: damaged})
	if item := &r.items[i]; err == nil {
		r.stages.bytes += item.group.partBytes / int64(item.group.chunkBlocks) * int64(len(item.blocks))
	}
	r.finish(i, err)
}

func (r *run) finish(i int, err error) {
	if r.states[i] != waiting {
		r.windowParts--
		r.windowBytes -= r.items[i].group.partBytes
	}
	if r.states[i] == requested {
		r.unanswered--
	}
	if r.states[i] != moving && !r.store {
		r.progress.Skip()
	}
	r.states[i] = finished
	if err != nil {
		r.results[i] = Result{Err: err}
	}
}

// abort fails every item that is not being moved.
func (r *run) abort(cause error) {
	for i, state := range r.states {
		switch state {
		case waiting:
			r.finish(i, cause)
		case requested:
			r.finishLease(i, partmover.Result{Err: cause})
		}
	}
	r.next = len(r.states)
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
				r.results[ending.Lease-r.firstLease] = Result{Err: err}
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
