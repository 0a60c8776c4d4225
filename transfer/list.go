package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var errListClosed = fault.Errorf(ErrClosed, "the list")

// A Selection picks descriptors of a [List] by index, in any order. A nil side is all of that side, and an
// empty one is nothing. The two sides must come to the same number of bytes. The slices are copied.
type Selection struct {
	Local, Remote []int
}

// A List is local and remote descriptors that are checked once and posted many times, also at once. Each side
// is a stream of bytes, so the two need not be cut alike. It outlives a lost connection, but none of its regions.
type List struct {
	endpoint      *Endpoint
	local, remote *side
	// pieces are the whole list's, unless uneven says why it can only be posted by index.
	pieces []transport.Piece
	uneven error

	// whole is the plan of pieces. planning is held by whoever replaces it.
	whole    atomic.Pointer[binding]
	planning turn
	closed   atomic.Bool
}

// Prepare checks two lists of spans, merges their neighbours, and sets their paths up. The sides may differ
// in length if the list is only posted by index. A strided span counts as that many descriptors.
func (e *Endpoint) Prepare(ctx context.Context, local, remote []Span) (*List, error) {
	here, localErr := expand("local", local)
	there, remoteErr := expand("remote", remote)
	if err := cmp.Or(localErr, remoteErr); err != nil {
		return nil, fmt.Errorf("prepare a list: %w", err)
	}
	l := &List{endpoint: e, local: here, remote: there, planning: newTurn()}
	l.pieces, l.uneven = everything(here, there).pair()
	err := e.do(ctx, "prepare a list for", here.keys, there.keys, func(r *Request) error {
		if l.uneven != nil {
			return r.attachAll()
		}
		b, err := l.enterWhole(r, true)
		if err == nil {
			b.users.Leave()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return l, nil
}

// attachAll sets up the paths that posts by index are likely to take.
func (r *Request) attachAll() error {
	for i := 0; i < len(r.remotes) && len(r.locals) > 0; i++ {
		local := r.locals[i%len(r.locals)]
		if local.Size == 0 || r.remotes[i].Size == 0 {
			continue
		}
		if _, _, err := r.session.Load().route(r.ctx, local, r.remotes[i], true); err != nil {
			return err
		}
	}
	return nil
}

// Put copies the chosen local descriptors to the chosen remote ones. The zero Selection is the whole list.
func (l *List) Put(ctx context.Context, chosen Selection, opts PostOptions) *Request {
	return l.post(ctx, transport.Put, chosen, opts)
}

// Get copies the other way.
func (l *List) Get(ctx context.Context, chosen Selection, opts PostOptions) *Request {
	return l.post(ctx, transport.Get, chosen, opts)
}

func (l *List) post(ctx context.Context, direction transport.Direction, chosen Selection, opts PostOptions) *Request {
	if l.zero() {
		return refused(errNoList)
	}
	r, refusal := l.endpoint.newMove(ctx, direction, l.local.keys, l.remote.keys, opts)
	if l.closed.Load() {
		refusal = errListClosed
	}
	if chosen.Local == nil && chosen.Remote == nil {
		return r.run(cmp.Or(refusal, l.uneven, l.remote.allow(direction)), true, func(wait bool) error {
			if err := r.enter(wait); err != nil {
				return err
			}
			b, err := l.enterWhole(r, wait)
			if err == nil {
				b.start(r, direction)
			}
			return err
		})
	}
	var invalid error
	r.selection, invalid = choose(l.local, l.remote, chosen)
	refusal = cmp.Or(refusal, invalid)
	quick := refusal == nil && max(r.selection.local.count(), r.selection.remote.count()) <= quickDescriptors
	return r.run(refusal, quick, func(wait bool) error { return r.move(direction, r.selection, wait) })
}

// enterWhole returns the plan of the whole list for a request that has entered its regions, and makes a new one if those have changed.
func (l *List) enterWhole(r *Request, wait bool) (*binding, error) {
	enter := func(b *binding) bool {
		return b != nil && b.session == r.session.Load() && slices.Equal(b.remotes, r.remotes) && b.users.Enter()
	}
	if b := l.whole.Load(); enter(b) {
		return b, nil
	} else if !wait {
		return nil, errWouldWait
	}
	if err := l.planning.take(r.ctx); err != nil {
		return nil, err
	}
	defer l.planning.give()
	if b := l.whole.Load(); enter(b) {
		return b, nil
	}
	b, err := r.bind(l.pieces, true, true)
	if err != nil {
		return nil, err
	}
	b.users.Enter()
	if l.keep(b); l.closed.Load() {
		l.keep(nil)
	}
	return b, nil
}

func (l *List) keep(b *binding) {
	if old := l.whole.Swap(b); old != nil {
		go old.close()
	}
}

// Close releases what the list keeps, on a GPU too. Requests that were posted go on.
func (l *List) Close() error {
	if l.zero() {
		return nil
	}
	l.closed.Store(true)
	l.keep(nil)
	return nil
}
