package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/kvcache/chunk"
)

const (
	// The unwritten budget is half the arena, in at most this many parts: each
	// is one more that the search for a victim has to step over.
	maxProtectedParts = 1024
	// warningInterval spaces out the log lines of writes that fail.
	warningInterval = 10 * time.Second
)

var errBudgetSpent = fmt.Errorf("%w: the write budget is spent", chunk.ErrDropped)

// The writer keeps the books on parts that wait for their files.
//
// Those within the unwritten budget are protected from eviction. The rest are
// spare: they are written if they are still in the arena when their turn comes.
type writer struct {
	protected, spare queue[*write]
	protectedParts   int
	protectedBytes   int64
	runningBytes     int64
	// pending counts the writes that are queued or running, of numbered so far.
	pending  int
	numbered uint64
	flushes  []*flush
	warned   time.Time

	// allowance is what the write budget had left at refilled.
	bytesPerDay, allowance float64
	refilled               time.Time
}

// A flush waits for the writes that were pending when it began.
type flush struct {
	upTo      uint64
	remaining int
	done      chan struct{}
}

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

func (o *Owner) mayProtect(bytes int64) bool {
	w := &o.writer
	return w.protectedParts == 0 ||
		w.protectedParts < maxProtectedParts && w.protectedBytes+chunk.RoundUp(bytes) <= o.config.RAMBytes/2
}

func (o *Owner) protect(r *resident) {
	r.protected = true
	o.writer.protectedParts++
	o.writer.protectedBytes += chunk.RoundUp(r.bytes)
}

func (o *Owner) unprotect(r *resident) {
	if r.protected {
		r.protected = false
		o.writer.protectedParts--
		o.writer.protectedBytes -= chunk.RoundUp(r.bytes)
	}
}

func (o *Owner) queueWrite(e *entry, r *resident, from origin) {
	o.writer.numbered++
	o.writer.pending++
	o.stats.UnwrittenBytes += r.bytes
	w := &write{origin: from, entry: e, resident: r, number: o.writer.numbered, queued: time.Now()}
	w.place.item, r.write = w, w
	if r.protected {
		o.writer.protected.push(&w.place)
	} else {
		o.writer.spare.push(&w.place)
		o.promoteWrites()
	}
}

// promoteWrites protects spare writes as far as the budget goes.
func (o *Owner) promoteWrites() {
	for w := o.writer.spare.head(); w != nil && o.mayProtect(w.resident.bytes); w = o.writer.spare.head() {
		o.protect(w.resident)
		o.writer.protected.push(&w.place)
	}
}

// finishWrite closes the books on a write, and reports err to the client that stored the part.
func (o *Owner) finishWrite(w *write, err error) {
	w.place.leave()
	w.resident.write = nil
	o.unprotect(w.resident)
	o.writer.pending--
	o.stats.UnwrittenBytes -= w.resident.bytes
	if err != nil && !errors.Is(err, errEvicted) {
		o.reportUnwritten(w.client, err)
	}
	o.writer.flushes = slices.DeleteFunc(o.writer.flushes, func(f *flush) bool {
		if w.number <= f.upTo {
			if f.remaining--; f.remaining == 0 {
				close(f.done)
			}
		}
		return f.remaining == 0
	})
}

func (o *Owner) reportUnwritten(c *Client, cause error) {
	if errors.Is(cause, chunk.ErrDropped) {
		o.stats.DroppedWrites++
	} else {
		o.stats.FailedWrites++
	}
	if c != nil {
		c.unwritten++
		c.unwrittenCause = cmp.Or(c.unwrittenCause, cause)
	}
	if time.Since(o.writer.warned) > warningInterval && o.life.Err() == nil {
		o.writer.warned = time.Now()
		o.config.Log.Warn("a chunk did not reach the directory", "error", cause,
			"dropped_so_far", o.stats.DroppedWrites, "failed_so_far", o.stats.FailedWrites)
	}
}

// awaitWrites waits for the writes that are pending now. It takes the mutex itself.
func (o *Owner) awaitWrites(ctx context.Context) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.writer.pending == 0 {
		return nil
	}
	f := &flush{upTo: o.writer.numbered, remaining: o.writer.pending, done: make(chan struct{})}
	o.writer.flushes = append(o.writer.flushes, f)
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
	o.writer.flushes = slices.DeleteFunc(o.writer.flushes, func(other *flush) bool { return other == f })
	return fmt.Errorf("%d parts are not written yet: %w", f.remaining, cmp.Or(context.Cause(ctx), chunk.ErrClosed))
}
