package transfer

import (
	"context"
	"slices"

	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/ring"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A kernelCarrier gives the proxy's batches straight to the links, since the anchor has entered all that they need.
type kernelCarrier struct{ anchor *Request }

func (c kernelCarrier) Move(ctx context.Context, direction transport.Direction, pieces []transport.Piece, done func(error)) {
	if direction == transport.Get {
		c.move(ctx, direction, pieces, done)
		return
	}
	c.write(ctx, done, func(done func(error)) { c.move(ctx, direction, pieces, done) })
}

// write calls start once it has passed the fence.
func (c kernelCarrier) write(ctx context.Context, done func(error), start func(done func(error))) {
	s := c.anchor.session.Load()
	if s.passFence(ctx, false) == nil {
		start(c.noting(done))
		return
	}
	go func() {
		if err := s.passFence(ctx, true); err != nil {
			done(err)
		} else {
			start(c.noting(done))
		}
	}()
}

// noting tells the fence of a write that fails.
func (c kernelCarrier) noting(done func(error)) func(error) {
	s := c.anchor.session.Load()
	return func(err error) {
		if err != nil {
			s.endpoint.agent.fence.note(s)
		}
		done(err)
	}
}

func (c kernelCarrier) move(ctx context.Context, direction transport.Direction, pieces []transport.Piece, done func(error)) {
	b, err := c.anchor.bind(pieces, false, false)
	if err != nil {
		done(err)
		return
	}
	each := afterAll(len(b.plans), func(err error) {
		b.closePlans()
		done(err)
	})
	for _, plan := range b.plans {
		plan.Start(ctx, direction, each)
	}
}

func (c kernelCarrier) Add(ctx context.Context, signals []ring.Signal, done func(error)) {
	c.write(ctx, done, func(done func(error)) { c.add(ctx, signals, done) })
}

func (c kernelCarrier) add(ctx context.Context, signals []ring.Signal, done func(error)) {
	byPath, err := c.sums(ctx, signals)
	if err != nil {
		done(err)
		return
	}
	calls := 0
	for _, sums := range byPath {
		calls += (len(sums) + memory.MaxSums - 1) / memory.MaxSums
	}
	each := afterAll(calls, done)
	for path, sums := range byPath {
		for some := range slices.Chunk(sums, memory.MaxSums) {
			c.anchor.session.Load().links[path].Add(ctx, some, each)
		}
	}
}

// PutAndAdd needs everything to take one link. It leaves errors of routing to Move and Add, which meet them again.
func (c kernelCarrier) PutAndAdd(ctx context.Context, pieces []transport.Piece, signals []ring.Signal, done func(error)) bool {
	byPath, err := c.sums(ctx, signals)
	path := slices.IndexFunc(byPath, func(sums []transport.Sum) bool { return len(sums) == len(signals) })
	if err != nil || path < 0 || c.anchor.session.Load().passFence(ctx, false) != nil {
		return false
	}
	joiner, joins := c.anchor.session.Load().links[path].(transport.Joiner)
	if !joins {
		return false
	}
	lists, err := c.anchor.sortByPath(pieces, false)
	return err == nil && len(lists[path].Pieces) == len(pieces) && joiner.PutAndAdd(ctx, &lists[path].List, byPath[path], c.noting(done))
}

// sums gives each signal to the best path for its region.
func (c kernelCarrier) sums(ctx context.Context, signals []ring.Signal) (byPath [][]transport.Sum, err error) {
	s := c.anchor.session.Load()
	byPath = make([][]transport.Sum, len(s.links))
	var path int
	var remote transport.Remote
	for i, signal := range signals {
		if i == 0 || signal.Remote != signals[i-1].Remote {
			if path, remote, err = s.route(ctx, nil, c.anchor.remotes[signal.Remote], false); err != nil {
				return nil, err
			}
			byPath[path] = slices.Grow(byPath[path], len(signals)-i)
		}
		byPath[path] = append(byPath[path], transport.Sum{Remote: remote, Offset: signal.Offset, Delta: signal.Delta})
	}
	return byPath, nil
}
