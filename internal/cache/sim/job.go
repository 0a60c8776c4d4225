package sim

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// A job stores or loads parts through a window of leases, as kvcache's do.
type job struct {
	store, wait bool
	parts       []proto.Request
	// windowBytes defaults to a quarter of the arena, and patience, which is for no progress, to 30 s.
	windowBytes int64
	patience    time.Duration
	ttl         time.Duration
	label       string
	// spoil makes its moves fail halfway.
	spoil bool
	// form chooses how a store keeps a part, which is otherwise plain. It may lie.
	form func(plainBytes int64) proto.Form
	// slander makes its loads report their parts as damaged.
	slander bool
	// into, for the load of one part, receives it.
	into *tier.Memory
}

// An item is one part of a job, and in the end its result.
type item struct {
	proto.Request
	err  error
	tier proto.Tier
	form proto.Form
	// waited is the time from its request until the owner's answer.
	waited time.Duration

	asked                  time.Duration
	moving, finished       bool
	withdrawn              bool
	answered, endedAtOwner bool
	extents                []arena.Extent
}

// firstError returns that of the first item which has one.
func firstError(items []*item) error {
	for _, it := range items {
		if it.err != nil {
			return it.err
		}
	}
	return nil
}

func (c *client) do(j job) []*item { return c.session().do(context.Background(), j) }

// A running is a job under way.
type running struct {
	job
	*connection
	items             []*item
	next, open        int
	openBytes         int64
	began, progressed time.Duration
}

// do returns only when none of the job's moves runs any more. c may be nil.
func (c *connection) do(ctx context.Context, j job) []*item {
	r := &running{job: j, connection: c}
	for _, part := range j.parts {
		r.items = append(r.items, &item{Request: part, err: proto.ErrUnavailable})
	}
	if c == nil {
		return r.items
	}
	r.windowBytes, r.patience, r.progressed = cmp.Or(j.windowBytes, c.run.arena.Bytes/4), cmp.Or(j.patience, 30*time.Second), c.now
	r.began = c.now
	for r.request(); r.open > 0; r.request() {
		if c.lost {
			r.abort(proto.ErrUnavailable)
		} else if !sched.AwaitFor(ctx, c.process, c.changed.Next(), r.progressed+r.patience-c.now) {
			r.abort(cmp.Or(context.Cause(ctx), context.DeadlineExceeded))
		}
	}
	return r.items
}

func (r *running) request() {
	batch, from := proto.Batch{Store: r.store, Wait: r.wait, Label: r.label, TTL: r.ttl, Submitted: r.run.Now().Add(r.began - r.now).UnixNano()}, r.next
	for ; r.next < len(r.items) && r.open < proto.MaxBatch && (r.open == 0 || r.openBytes+r.items[r.next].Bytes <= r.windowBytes); r.next++ {
		it := r.items[r.next]
		it.Lease, it.asked = r.number(), r.now
		r.open++
		r.openBytes += it.Bytes
		batch.Requests = append(batch.Requests, it.Request)
	}
	if items := r.items[from:r.next]; len(items) > 0 {
		r.send(func() {
			if r.end.Begin(batch, func(g proto.Grant) { r.deliver(items[g.Lease-items[0].Lease], g) }) != nil {
				r.hangUp()
			}
		})
	}
}

// deliver runs in the owner.
func (r *running) deliver(it *item, g proto.Grant) {
	if it.answered || it.endedAtOwner {
		r.run.host.failf("lease %d is answered twice, or after its end", g.Lease)
	}
	it.answered, it.waited = true, r.now-it.asked
	r.note(g.Lease<<8 | uint64(g.Tier))
	if g.Extents != nil && !it.withdrawn {
		it.extents, it.form = g.Extents, g.Form
		r.checkGrant(it)
		r.run.touch(it.extents, r.store)
	}
	r.reply(func() {
		switch r.progressed = r.now; {
		case it.withdrawn:
		case g.Extents == nil:
			it.tier = g.Tier
			r.finish(it, g.Err)
		default:
			it.tier, it.moving = g.Tier, true
			if r.store && r.form != nil {
				it.form = r.form(it.Bytes)
			}
			r.moves++
			r.Go(func() { r.move(it) })
		}
	})
}

var (
	errSpoilt      = errors.New("the move failed")
	errUndecodable = errors.New("the part cannot be decoded")
)

// move copies a part in two halves, between which anything may happen.
func (r *running) move(it *item) {
	form := it.form
	if !form.Holds(it.Bytes) {
		form = proto.Form{Bytes: it.Bytes}
	}
	memory, data, size := tier.Memory{Buffers: r.run.arena.Slices(it.extents)}, content(it.Part, form), form.Bytes
	if r.store {
		// A store may use all its room for scratch.
		data, size = data[:proto.RoundUp(it.Bytes)], proto.RoundUp(it.Bytes)
	}
	var err error
	for half, at := range []int64{0, size / 2} {
		if half == 1 && r.lateCopy > 0 {
			r.hangUp()
			r.sleep(r.lateCopy)
		}
		if r.sleep(r.toClient.link.latency + r.upTo(100*time.Microsecond)); r.killed || r.spoil && half == 1 {
			err = errSpoilt
			break
		}
		for _, b := range memory.Window(at, []int64{size / 2, size}[half]-at) {
			r.moveRange(it, b, data[at:][:len(b)], at)
			at += int64(len(b))
		}
	}
	if !r.store && err == nil && r.into == nil && (r.slander || form.Codec == undecodable) {
		err = errUndecodable
	}
	it.moving, r.progressed = false, r.now
	r.moves--
	r.endLease(it, err)
	r.changed.Raise()
	r.closeIfDrained()
}

func (r *running) moveRange(it *item, inArena, data []byte, at int64) {
	if r.store {
		copy(inArena, data)
		return
	}
	if r.run.host.checked += int64(len(data)); !bytes.Equal(inArena, data) {
		r.run.host.failf("a load of %s from %v got wrong bytes", format.Name(it.Part), it.tier)
	}
	if r.into != nil && len(data) > 0 {
		for _, b := range r.into.Window(at, int64(len(data))) {
			inArena = inArena[copy(b, inArena):]
		}
		r.into.Progress()
	}
}

// endLease finishes a store that has arrived only once the owner has heard of it.
func (r *running) endLease(it *item, err error) {
	r.run.untouch(it.extents)
	it.withdrawn, it.extents = true, nil
	r.send(func() {
		ending := proto.Ending{Lease: it.Lease, Moved: err == nil, Form: it.form, Damaged: errors.Is(err, errUndecodable)}
		if ending.Damaged {
			r.run.log.lossAt = r.steps
			r.run.host.faults["part reported as damaged"]++
		}
		if ending.Moved && !r.store {
			r.run.witness.noteLoad(it.Part)
		}
		failure := r.end.End(context.Background(), []proto.Ending{ending})
		if errors.Is(failure, proto.ErrInvalid) {
			r.run.host.faults["impossible form claimed"]++
		}
		if it.endedAtOwner = !errors.Is(failure, proto.ErrClosed); r.store && err == nil {
			r.reply(func() { r.finish(it, failure) })
		}
	})
	if !r.store || err != nil {
		r.finish(it, err)
	}
}

func (r *running) finish(it *item, err error) {
	if !it.finished {
		it.finished, it.err = true, err
		r.open--
		r.openBytes -= it.Bytes
	}
}

// abort fails every item, and waits for those that are being moved.
func (r *running) abort(cause error) {
	asked := r.items[:r.next]
	for _, it := range r.items[r.next:] {
		it.err = cause
	}
	r.next = len(r.items)
	for _, it := range asked {
		if !it.finished && !it.moving && !it.withdrawn {
			r.endLease(it, cause)
		}
	}
	for slices.ContainsFunc(asked, func(it *item) bool { return it.moving }) {
		_ = r.Await(context.Background(), r.changed.Next()) // That context never ends.
	}
	for _, it := range asked {
		r.finish(it, cause)
	}
}
