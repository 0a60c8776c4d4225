package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// The unwritten budget is half the arena, in at most this many parts for a writer: each
	// is one more that the search for a victim has to step over.
	maxProtectedParts = 1024
	// warningInterval spaces out the log lines of writes that fail.
	warningInterval = 10 * time.Second
)

var errBudgetSpent = fmt.Errorf("%w: the write budget is spent", proto.ErrDropped)

// A resident has a slot for each writer: the directories', and then one for each kind of backend.
const (
	fileSlot    = 0
	writerSlots = proto.Tiers - proto.Disk
)

// A writer keeps the books on parts that wait for the directories, or for one backend.
//
// Those within its share of the unwritten budget are protected from eviction. The rest
// are spare: they are written if they are still in the arena when their turn comes.
type writer struct {
	name        string
	slot        int
	budgetBytes int64
	errTooSlow  error

	protected, spare queue[*write]
	protectedParts   int
	protectedBytes   int64
	runningBytes     int64
	// pending counts the writes that are queued or running.
	pending         int
	unwrittenBytes  int64
	dropped, failed int64
	warned          time.Time

	// allowance is what the write budget had left at refilled.
	bytesPerDay, allowance float64
	refilled               time.Time
}

// The backlog is the writes of all writers: pending of them are queued or running, of numbered so far.
type backlog struct {
	pending  int
	numbered uint64
	flushes  []*flush
}

// A flush waits for the writes that were pending when it began.
type flush struct {
	upTo      uint64
	remaining int
	done      chan struct{}
}

// newWriter gives each an equal share of the unwritten budget, so that a slow tier costs no other its writes.
func (o *Owner) newWriter(name string, slot int) *writer {
	shares := int64(min(len(o.config.Dirs), 1))
	for _, plugin := range o.config.plugins {
		if !plugin.ReadOnly {
			shares++
		}
	}
	w := &writer{
		name: name, slot: slot, budgetBytes: o.config.RAMBytes / 2 / max(shares, 1),
		errTooSlow: fmt.Errorf("%w: %s is too slow to write it before it left the arena", proto.ErrDropped, name),
	}
	o.writers = append(o.writers, w)
	return w
}

// openWriters appends those whose tier takes writes now.
func (o *Owner) openWriters(writers []*writer) []*writer {
	if o.anyWritable() {
		writers = append(writers, o.writer)
	}
	for _, b := range o.backends {
		if b.takesWrites() {
			writers = append(writers, b.writer)
		}
	}
	return writers
}

func (w *writer) bit() uint8 { return 1 << w.slot }

func (w *writer) next() *write { return cmp.Or(w.protected.head(), w.spare.head()) }

// affords reports whether the write budget allows a part now. It saves up an
// hour's share at most, and lets a part that is larger than that run it into debt.
func (w *writer) affords(bytes int64) bool {
	if w.bytesPerDay == 0 {
		return true
	}
	now, most := time.Now(), w.bytesPerDay/24
	w.allowance = min(most, w.allowance+now.Sub(w.refilled).Hours()*most)
	w.refilled = now
	return w.allowance >= min(float64(bytes), most)
}

func (w *writer) spend(bytes int64) bool {
	if !w.affords(bytes) {
		return false
	}
	w.allowance -= float64(bytes)
	return true
}

func (w *writer) mayProtect(bytes int64) bool {
	return w.protectedParts == 0 ||
		w.protectedParts < maxProtectedParts && w.protectedBytes+proto.RoundUp(bytes) <= w.budgetBytes
}

func (w *writer) protect(r *resident) {
	r.protected |= w.bit()
	w.protectedParts++
	w.protectedBytes += proto.RoundUp(r.bytes)
}

func (w *writer) unprotect(r *resident) {
	if r.protected&w.bit() != 0 {
		r.protected &^= w.bit()
		w.protectedParts--
		w.protectedBytes -= proto.RoundUp(r.bytes)
	}
}

// promote protects spare writes as far as the budget goes.
func (w *writer) promote() {
	for next := w.spare.head(); next != nil && w.mayProtect(next.resident.bytes); next = w.spare.head() {
		w.protect(next.resident)
		w.protected.push(&next.place)
	}
}

func (o *Owner) queueWrite(by *writer, e *entry, r *resident, from origin) {
	o.backlog.numbered++
	o.backlog.pending++
	by.pending++
	by.unwrittenBytes += r.bytes
	w := &write{origin: from, writer: by, entry: e, resident: r, number: o.backlog.numbered, queued: time.Now()}
	w.place.item = w
	r.setWrite(by.slot, w)
	if r.protected&by.bit() != 0 {
		by.protected.push(&w.place)
	} else {
		by.spare.push(&w.place)
		by.promote()
	}
}

// finishWrite closes the books on a write, and reports err to the client that stored the part.
func (o *Owner) finishWrite(w *write, err error) {
	w.place.leave()
	w.resident.setWrite(w.writer.slot, nil)
	w.writer.unprotect(w.resident)
	w.writer.pending--
	w.writer.unwrittenBytes -= w.resident.bytes
	o.backlog.pending--
	if err != nil && !errors.Is(err, errEvicted) {
		o.reportUnwritten(w.writer, w.client, err)
	}
	o.backlog.flushes = slices.DeleteFunc(o.backlog.flushes, func(f *flush) bool {
		if w.number <= f.upTo {
			if f.remaining--; f.remaining == 0 {
				close(f.done)
			}
		}
		return f.remaining == 0
	})
}

func (o *Owner) reportUnwritten(w *writer, c *Client, cause error) {
	if errors.Is(cause, proto.ErrDropped) {
		w.dropped++
	} else {
		w.failed++
	}
	if c != nil {
		if c.unwritten++; c.unwritten == 1 {
			c.unwrittenPlace, c.unwrittenCause = w.name, cause
		}
	}
	if time.Since(w.warned) > warningInterval && o.life.Err() == nil {
		w.warned = time.Now()
		o.config.Log.Warn("a chunk did not reach "+w.name, "error", cause, "dropped_so_far", w.dropped, "failed_so_far", w.failed)
	}
}

// awaitWrites waits for the writes that are pending now. It takes the mutex itself.
func (o *Owner) awaitWrites(ctx context.Context) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.backlog.pending == 0 {
		return nil
	}
	f := &flush{upTo: o.backlog.numbered, remaining: o.backlog.pending, done: make(chan struct{})}
	o.backlog.flushes = append(o.backlog.flushes, f)
	o.mu.Unlock()
	select {
	case <-f.done:
	case <-ctx.Done():
	case <-o.life.Done():
	}
	o.mu.Lock()
	if f.remaining == 0 {
		return nil
	}
	o.backlog.flushes = slices.DeleteFunc(o.backlog.flushes, func(other *flush) bool { return other == f })
	return fmt.Errorf("%d parts are not written yet: %w", f.remaining, cmp.Or(context.Cause(ctx), proto.ErrClosed))
}
