package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// The backlog is the writes of all writers: pending of them are queued or running, of numbered so far.
type backlog struct {
	owner    *Owner
	pending  int
	numbered uint64
	flushes  []*flush
}

// A flush waits for the writes that were pending when it began.
type flush struct {
	upTo      uint64
	remaining int
	done      context.CancelFunc
}

func (b *backlog) add() (number uint64) {
	b.pending++
	b.numbered++
	return b.numbered
}

func (b *backlog) remove(number uint64) {
	b.pending--
	for _, f := range b.flushes {
		if number <= f.upTo {
			if f.remaining--; f.remaining == 0 {
				f.done()
			}
		}
	}
}

// await waits for the writes that are pending now, until ctx ends or the owner closes.
func (b *backlog) await(ctx context.Context) error {
	if b.pending == 0 {
		return nil
	}
	over, done := context.WithCancel(b.owner.life)
	defer done()
	f := &flush{b.numbered, b.pending, done}
	b.flushes = append(b.flushes, f)
	err := b.owner.await(ctx, over.Done())
	b.flushes = slices.DeleteFunc(b.flushes, func(other *flush) bool { return other == f })
	if f.remaining == 0 {
		return nil
	}
	return fmt.Errorf("%d parts are not written yet: %w", f.remaining, cmp.Or(err, proto.ErrClosed))
}
