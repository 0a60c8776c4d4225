package owner

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// End implements proto.Session.
func (c *Client) End(_ context.Context, endings []proto.Ending) error {
	o := c.owner
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	for _, ending := range endings {
		if l := c.leases[ending.Lease]; l != nil && l.resident == nil {
			o.withdraw(l)
		} else if l != nil {
			o.endLease(l, ending.Moved)
		}
	}
	return nil
}

func (o *Owner) endLease(l *lease, moved bool) {
	o.forget(l)
	o.stopMoving(l, moved)
	e, r := l.entry, l.resident
	switch {
	case l.client.guest && moved:
		o.stats.ServedBytes += l.Bytes
	case !l.batch.Store || r.detached:
	case moved:
		o.commit(l)
	default:
		o.discard(e, r)
	}
	o.unpin(r)
}

// stopMoving takes a granted lease out of the figures for what is under way.
func (o *Owner) stopMoving(l *lease, moved bool) {
	if !l.moving {
		return
	}
	l.moving = false
	o.moving--
	now, bytes := time.Now(), int64(0)
	stage, total := StageLoadMove, &o.stats.LoadedBytes
	if l.batch.Store {
		stage, total = StageStoreMove, &o.stats.StoredBytes
	}
	if moved {
		bytes = l.Bytes
		o.config.Observe(stage, now.Sub(l.granted))
	}
	*total += bytes
	if !l.batch.Store {
		o.ramMeter.stop(now, bytes)
	}
}

// commit makes a stored part visible, and queues its write.
func (o *Owner) commit(l *lease) {
	e, r := l.entry, l.resident
	o.clearPadding(r)
	r.filled = true
	e.inRAM |= 1 << r.rank
	if e.diskHandle != policy.None {
		o.queueWrite(o.writer, e, r, l.origin())
	} else {
		o.writer.unprotect(r) // The directory has evicted it already, or there is none.
	}
	o.queueUploads(e, r, l.origin())
	o.settle(e)
	o.wake(r, o.serve)
}

// clearPadding keeps another chunk's bytes out of a part's file, where the padding goes too.
func (o *Owner) clearPadding(r *resident) {
	last := o.arena.Slice(r.extents[len(r.extents)-1])
	clear(last[int64(len(last))-(proto.RoundUp(r.bytes)-r.bytes):])
}
