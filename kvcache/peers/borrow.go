package peers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/transfer"
)

const (
	// maxLenders bounds the peers that one read tries.
	maxLenders = 3
	// piecesInFlight is how many pieces of one part travel at once.
	piecesInFlight = 16
)

var (
	errAltered = fmt.Errorf("%w: it changed on the way", proto.ErrCorrupt)
	errStalled = errors.New("a loan has brought no bytes for too long: the peer's disk or link is slow, or it has too many borrowers")
)

// Write implements tier.Tier. Peers fetch what they want, and nothing is pushed to them.
func (*node) Write(context.Context, format.Header, tier.Memory) error { return tier.ErrReadOnly }

// Read implements tier.Tier.
func (n *node) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	failure := fmt.Errorf("%w: no peer has it", proto.ErrNotFound)
	var tried []*peer
	for p := n.holders.recall(holding{part.Shelf.Namespace, part.Key}); len(tried) < maxLenders; p = nil {
		if p == nil || p.down.Load() {
			holders, err := n.search(ctx, []proto.Shelf{part.Shelf}, []proto.Key{part.Key}, false, tried)
			if err != nil || holders[0] == nil {
				return proto.Form{}, cmp.Or(err, failure)
			}
			p = holders[0]
		}
		into.Progress() // Each lender has its own time.
		form, err := n.borrow(ctx, p, part, plainBytes, into)
		switch {
		case err == nil:
			return form, nil
		case ctx.Err() != nil:
			return proto.Form{}, context.Cause(ctx)
		case errors.Is(err, proto.ErrCorrupt):
			failure = fmt.Errorf("from %s: %w", p.address, err)
		default:
			if !errors.As(err, new(refusedError)) {
				n.markDown(p, err)
			}
			failure = fmt.Errorf("%w: from %s: %s", proto.ErrNotFound, p.address, err.Error())
		}
		tried = append(tried, p)
	}
	return proto.Form{}, failure
}

// borrow reads a part from one peer's arena, and checks it.
func (n *node) borrow(caller context.Context, p *peer, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	loan := n.lastID.Add(1)
	ctx, fail := context.WithCancelCause(caller)
	defer fail(nil)
	// Renewing also finds out that a peer has died while its answer is awaited.
	renewal := time.AfterFunc(n.beat, func() { n.spawn(func() { fail(n.renew(ctx, p, loan)) }) })
	defer renewal.Stop()
	stalled := time.AfterFunc(n.stall, func() { fail(errStalled) })
	defer stalled.Stop()
	progress := into.Progress
	into.Progress = func() {
		stalled.Reset(n.stall)
		progress()
	}

	place, err := n.ask(ctx, p, message{
		Verb: verbBorrow, ID: loan, Shelves: shelvesOut(part.Shelf), Tenant: tenantOut(part.Shelf), Keys: []proto.Key{part.Key}, Rank: part.Rank,
		Bytes: plainBytes, Summed: n.summing,
	})
	if errors.As(err, new(refusedError)) {
		return proto.Form{}, err
	}
	var sums []uint32
	if err == nil {
		sums, err = n.fetch(ctx, p, place, plainBytes, into)
	}
	if errors.Is(err, transfer.ErrAltered) {
		err = errAltered
	}
	if err != nil {
		n.spawn(func() { _, _ = n.giveBack(n.life, p, loan, 0) }) // Otherwise it expires.
		return proto.Form{}, cmp.Or(context.Cause(ctx), err)
	}
	// A renewal that crosses the loan's end fails, and must not fail the read.
	want, err := n.giveBack(caller, p, loan, place.Bytes)
	if err == nil && !slices.Equal(sums, want.Sums) {
		err = errAltered
	}
	if err != nil {
		return proto.Form{}, err
	}
	return place.form(), nil
}

// renew keeps a loan alive until ctx ends, or says why it cannot.
func (n *node) renew(ctx context.Context, p *peer, loan uint64) error {
	for {
		bounded, cancel := within(ctx, n.silence)
		_, err := n.ask(bounded, p, message{Verb: verbRenew, Loan: loan})
		cancel()
		if err != nil {
			return err
		}
		select {
		case <-time.After(n.beat):
		case <-ctx.Done():
			return nil
		}
	}
}

func (n *node) giveBack(ctx context.Context, p *peer, loan uint64, readBytes int64) (*message, error) {
	ctx, cancel := within(ctx, 2*n.silence)
	defer cancel()
	return n.ask(ctx, p, message{Verb: verbReturn, Loan: loan, Bytes: readBytes})
}

// fetch gets a part that has been lent, and returns its checksums if this node compares any.
func (n *node) fetch(ctx context.Context, p *peer, place *message, plainBytes int64, into tier.Memory) (sums []uint32, err error) {
	remote, err := place.spans(plainBytes)
	if err != nil {
		return nil, err
	}
	local := make([]transfer.Span, len(into.Extents))
	for i, e := range into.Extents {
		segment, offset := n.env.Arena.Locate(e)
		local[i] = n.segments[segment].Span(offset, e.Size)
	}
	pieces := cut(local, remote, place.Bytes)
	if n.summing {
		sums = make([]uint32, len(pieces))
	}
	return sums, n.inLane(ctx, p, &into, place.Bytes, func(progress func()) error {
		return n.through(ctx, p, func(from link) error {
			return getAll(ctx, from, pieces, func(i int64) {
				if progress(); n.summing { // Now it is still in the CPU's cache.
					sums[i] = into.Sum(i*pieceBytes, min(pieceBytes, place.Bytes-i*pieceBytes))
				}
			})
		})
	})
}

func getAll(ctx context.Context, from link, pieces [][]run, arrived func(piece int64)) error {
	group, ctx := errgroup.WithContext(ctx)
	var taken atomic.Int64
	for range min(piecesInFlight, len(pieces)) {
		group.Go(func() error {
			for i := taken.Add(1) - 1; i < int64(len(pieces)); i = taken.Add(1) - 1 {
				if err := from.get(ctx, pieces[i]); err != nil {
					return err
				}
				arrived(i)
			}
			return nil
		})
	}
	return group.Wait()
}

// A run is contiguous in both arenas.
type run struct{ local, remote transfer.Span }

// cut returns the runs of each piece. Both lists cover size bytes or more.
func cut(local, remote []transfer.Span, size int64) [][]run {
	pieces := make([][]run, (size+pieceBytes-1)/pieceBytes)
	var l, r transfer.Span
	for at := int64(0); at < size; {
		for l.Size == 0 {
			l, local = local[0], local[1:]
		}
		for r.Size == 0 {
			r, remote = remote[0], remote[1:]
		}
		length := min(l.Size, r.Size, size-at, pieceBytes-at%pieceBytes)
		pieces[at/pieceBytes] = append(pieces[at/pieceBytes], run{l.Key.Span(l.Offset, length), r.Key.Span(r.Offset, length)})
		l.Offset, l.Size, r.Offset, r.Size, at = l.Offset+length, l.Size-length, r.Offset+length, r.Size-length, at+length
	}
	return pieces
}
