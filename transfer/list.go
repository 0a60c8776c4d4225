package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var errListClosed = fault.Errorf(ErrClosed, "the list")

// A Selection picks descriptors of a [List] by index, in any order. A nil side is all of that side, and an
// empty one is nothing. The two sides must come to the same number of bytes. The slices are copied.
type Selection struct {
	Local, Remote []int
	// LocalOn and RemoteOn stand in for Local and Remote: 64-bit indices in a device's memory. They are not copied, but read
	// once [PostOptions.After] is done. Leave them unchanged until the request ends.
	LocalOn, RemoteOn device.Memory
}

// A List is local and remote descriptors that are checked once and posted many times, also at once. Each side
// is a stream of bytes, so the two need not be cut alike. It outlives a lost connection, but none of its regions.
type List struct {
	endpoint      *Endpoint
	local, remote *side
	// pieces are the whole list's, unless uneven says why it can only be posted by index.
	pieces []transport.Piece
	uneven error
	// pageBytes is the size of every descriptor if a GPU could expand their indices, and otherwise 0.
	pageBytes int64

	// whole is the plan of pieces, and pages that of posts by index. planning is held by whoever replaces one.
	whole, pages atomic.Pointer[binding]
	planning     turn
	closed       atomic.Bool
}

// Prepare checks two lists of spans, merges their neighbours, and sets their paths up. The sides may differ
// in length if the list is only posted by index. A strided span counts as that many descriptors.
func (e *Endpoint) Prepare(ctx context.Context, local, remote []Span) (*List, error) {
	here, localErr := expand("local", local)
	there, remoteErr := expand("remote", remote)
	if err := cmp.Or(localErr, remoteErr); err != nil {
		return nil, fmt.Errorf("prepare a list: %w", err)
	}
	l := &List{endpoint: e, local: here, remote: there, pageBytes: gpuPageBytes(here, there), planning: newTurn()}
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
	onDevice := chosen.LocalOn != device.Memory{} || chosen.RemoteOn != device.Memory{}
	if chosen.Local == nil && chosen.Remote == nil && !onDevice {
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
	r.selection, invalid = l.choose(chosen)
	refusal = cmp.Or(refusal, invalid)
	if refusal != nil || onDevice || max(r.selection.local.count(), r.selection.remote.count()) > quickDescriptors {
		return r.run(refusal, false, func(bool) error { return l.moveChosen(r, direction) })
	}
	return r.run(nil, true, func(wait bool) error { return r.move(direction, r.selection, wait) })
}

func (l *List) enterWhole(r *Request, wait bool) (*binding, error) {
	return l.enterKept(r, &l.whole, wait, func() (*binding, error) { return r.bind(l.pieces, true, true) })
}

// enterKept returns a plan that the list keeps to a request that has entered its regions, and binds a new one if those have changed.
func (l *List) enterKept(r *Request, kept *atomic.Pointer[binding], wait bool, bind func() (*binding, error)) (*binding, error) {
	enter := func(b *binding) bool {
		return b != nil && b.session == r.session.Load() && slices.Equal(b.remotes, r.remotes) && b.users.Enter()
	}
	if b := kept.Load(); enter(b) {
		return b, nil
	} else if !wait {
		return nil, errWouldWait
	}
	if err := l.planning.take(r.ctx); err != nil {
		return nil, err
	}
	defer l.planning.give()
	if b := kept.Load(); enter(b) {
		return b, nil
	}
	b, err := bind()
	if err != nil {
		return nil, err
	}
	b.users.Enter()
	if replace(kept, b); l.closed.Load() {
		replace(kept, nil)
	}
	return b, nil
}

func replace(kept *atomic.Pointer[binding], b *binding) {
	if old := kept.Swap(b); old != nil {
		go old.close()
	}
}

// Close releases what the list keeps, on a GPU too. Requests that were posted go on.
func (l *List) Close() error {
	if l.zero() {
		return nil
	}
	l.closed.Store(true)
	replace(&l.whole, nil)
	replace(&l.pages, nil)
	return nil
}
