package buffer

import (
	"context"
	"errors"
	"iter"
	"math"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/pool"
)

const (
	slotBytes   = 16 << 20 // a link stages through two, and each wakes the cores anew
	batchPieces = 4096
	shareBytes  = 512 << 10 // enough copying to be worth another core
	minShares   = 4         // fewer are copied before a second core wakes
)

// A mover copies between places, and returns when nothing touches them any more.
// It has device queues of its own, so it never waits behind a kernel, and serves
// one goroutine, so it never waits for staging memory.
type mover struct {
	context *Context
	links   []link // by member
}

// A link is a mover's way to one device. Its parts are made on first use.
type link struct {
	queue   *device.Queue
	staging pool.Block
}

func newMover(c *Context) *mover { return &mover{context: c, links: make([]link, len(c.members))} }

func (m *mover) close() (err error) {
	for i, l := range m.links {
		err = errors.Join(err, l.queue.Close())
		if l.staging != (pool.Block{}) {
			err = errors.Join(err, m.context.members[i].allocator.Free(l.staging))
		}
	}
	return err
}

// connected says whether one copy can move bytes between two members.
// Each OpenCL device has a context of its own.
func (c *Context) connected(a, b int) bool {
	return a == b || c.members[a].driver == c.members[b].driver && c.members[a].can.Pointers
}

// on lets work use a member's queue, and waits for what it queued.
func (m *mover) on(member int, work func(*device.Queue) error) (err error) {
	l := &m.links[member]
	if l.queue == nil {
		if l.queue, err = m.context.members[member].device.NewQueue(device.QueueOptions{}); err != nil {
			return err
		}
	}
	err = work(l.queue)
	if err = firstOf(err, l.queue.Sync(context.Background())); err != nil {
		_ = l.queue.Close() // its failure is final, so the next use makes another
		l.queue = nil
	}
	return err
}

// migrate moves pieces of one buffer, and counts them.
func (m *mover) migrate(dst, src place, pieces iter.Seq[piece]) (err error) {
	direct := dst.onDevice() && src.onDevice() && m.context.connected(dst.member, src.member)
	if direct {
		err = m.on(dst.member, func(q *device.Queue) error { return copyAll(q, dst.memory, src.memory, pieces) })
	} else {
		err = m.stage(dst, src, pieces)
	}
	if err != nil {
		return err
	}
	var moved int64
	for p := range pieces {
		moved += p.size
	}
	if m.context.migratedBytes.Add(moved); direct {
		m.context.directBytes.Add(moved)
	}
	return nil
}

// exchange moves a use's bytes to or from an area of a slice. A contiguous range
// is left to the driver, which alone knows whether the slice is pinned.
func (m *mover) exchange(u *use, slice []byte, area shape) error {
	at, writing := u.replica.place, u.mode&writes != 0
	switch bounds := area.bounds(); {
	case area.rows() == 1 && at.onDevice():
		return m.on(at.member, func(q *device.Queue) error {
			if writing {
				return q.Write(context.Background(), u.memory(), slice[bounds.Start:bounds.End])
			}
			return q.Read(context.Background(), slice[bounds.Start:bounds.End], u.memory())
		})
	case writing:
		return m.stage(at, place{bytes: slice}, pairUp(u.area, area))
	}
	return m.stage(place{bytes: slice}, at, pairUp(area, u.area))
}

// batches groups pieces, cutting them where needed. Each batch is a new slice.
func batches(pieces iter.Seq[piece], maxBytes int64) iter.Seq[[]piece] {
	return func(yield func([]piece) bool) {
		var batch []piece
		room := maxBytes
		for p := range pieces {
			for p.size > 0 {
				size := min(p.size, room)
				batch, room = append(batch, piece{p.dst, p.src, size}), room-size
				p = piece{p.dst + size, p.src + size, p.size - size}
				if room > 0 && len(batch) < batchPieces {
					continue
				}
				if !yield(batch) {
					return
				}
				batch, room = nil, maxBytes
			}
		}
		if len(batch) > 0 {
			yield(batch)
		}
	}
}

func copyAll(q *device.Queue, dst, src device.Memory, pieces iter.Seq[piece]) error {
	for batch := range batches(pieces, math.MaxInt64) {
		if err := copyBatch(q, dst, src, batch); err != nil {
			return err
		}
	}
	return nil
}

func copyBatch(q *device.Queue, dst, src device.Memory, batch []piece) error {
	to, from := make([]device.Memory, len(batch)), make([]device.Memory, len(batch))
	for i, p := range batch {
		var dstErr, srcErr error
		to[i], dstErr = dst.Slice(p.dst, p.size)
		from[i], srcErr = src.Slice(p.src, p.size)
		if err := firstOf(dstErr, srcErr); err != nil {
			return err
		}
	}
	return q.CopyBatch(to, from)
}

// copyBytes uses several cores, because one is much slower than a GPU's link.
// They wake one after another, so each takes shares for as long as there are any.
func copyBytes(dst, src []byte) {
	shares := len(src) / shareBytes
	if shares < minShares {
		copy(dst, src)
		return
	}
	var taken atomic.Int64
	var left sync.WaitGroup
	work := func() {
		for i := int(taken.Add(1)); i <= shares; i = int(taken.Add(1)) {
			start, end := len(src)*(i-1)/shares, len(src)*i/shares
			copy(dst[start:end], src[start:end])
			left.Done()
		}
	}
	left.Add(shares)
	for range min(shares, runtime.GOMAXPROCS(0)) - 1 {
		go work()
	}
	work()
	left.Wait()
}
