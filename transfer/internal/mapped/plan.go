package mapped

import (
	"context"
	"os"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A copier moves bytes between any two areas of this process.
type copier struct {
	engine    *memory.Engine
	fileTurns chan struct{}
	crew      crew
}

// Carries refuses nothing: what cannot be copied straight goes through a stage.
func (*copier) Carries(*memory.Area, transport.Remote) error { return nil }

func (c *copier) Atomic(ctx context.Context, remote transport.Remote, offset int64, op memory.Atomic, done func(old uint64, err error)) {
	if area := remote.Mapped(); area.Bytes != nil {
		done(c.atomic(ctx, area, offset, op))
	} else {
		go func() { done(c.atomic(ctx, area, offset, op)) }()
	}
}

func (c *copier) atomic(ctx context.Context, area *memory.Area, offset int64, op memory.Atomic) (old uint64, err error) {
	if err := enter(ctx, area); err != nil {
		return 0, err
	}
	defer leave(area)
	return c.engine.Atomic(ctx, area, offset, op)
}

func (c *copier) Add(ctx context.Context, sums []transport.Sum, done func(error)) {
	var areas []*memory.Area
	mapped := make([]memory.Sum, len(sums))
	for i, s := range sums {
		if mapped[i] = (memory.Sum{Area: s.Remote.Mapped(), Offset: s.Offset, Delta: s.Delta}); i == 0 || s.Remote != sums[i-1].Remote {
			areas = append(areas, mapped[i].Area)
		}
	}
	add := func() error {
		if err := enter(ctx, areas...); err != nil {
			return err
		}
		defer leave(areas...)
		return c.engine.Add(ctx, mapped)
	}
	if slices.ContainsFunc(areas, func(a *memory.Area) bool { return a.Bytes == nil }) {
		go func() { done(add()) }()
	} else {
		done(add())
	}
}

// A plan is a transport.Plan. A long one that is not reused does its thinking after Start has returned.
type plan struct {
	*copier
	list
	// A short list is copied inline if it is all in host memory, and by express if it is all on that rig's GPU.
	inline  bool
	express *memory.Rig
	// parts is nil until the plan is built.
	parts []part
}

// A part moves those pieces of a list that all take one route. It may run many times at once.
type part interface {
	run(ctx context.Context, direction transport.Direction) error
	close()
}

func (c *copier) Plan(l *transport.List, reused bool) (transport.Plan, error) {
	p := &plan{copier: c, list: list{locals: l.Locals, remotes: mappedAreas(l.Remotes), pieces: l.Pieces, bytes: l.Bytes}}
	var err error
	if p.inline, p.express = p.quickOnCPU(), c.quickOnGPU(&p.list); p.inline || p.express != nil {
		err = p.checkOverlaps()
	} else if reused {
		err = p.build(true)
	}
	if err != nil {
		p.Close()
		return nil, err
	}
	return p, nil
}

func mappedAreas(remotes []transport.Remote) []*memory.Area {
	areas := make([]*memory.Area, len(remotes))
	for i, remote := range remotes {
		areas[i] = remote.Mapped()
	}
	return areas
}

// Expected implements transport.Expectant.
func (p *plan) Expected() bool { return p.express != nil && p.express.ExpressAwake() }

func (p *plan) build(reused bool) error {
	if err := p.checkOverlaps(); err != nil {
		return err
	}
	for route, l := range p.byRoute() {
		part, err := p.newPart(route, l, reused)
		if err != nil {
			return err
		}
		p.parts = append(p.parts, part)
	}
	return nil
}

func (p *plan) Start(ctx context.Context, direction transport.Direction, done func(error)) {
	if err := enter(ctx, p.remotes...); err != nil {
		done(err)
		return
	}
	finish := func(err error) {
		leave(p.remotes...)
		done(err)
	}
	switch {
	case p.inline:
		finish(p.crew.copy(&p.list, direction))
	case p.express != nil:
		p.express.Express(ctx, p.tiles, direction == transport.Get, finish)
	default:
		go func() { finish(p.run(ctx, direction)) }()
	}
}

func (p *plan) run(ctx context.Context, direction transport.Direction) error {
	if err := p.checkLengths(direction); err != nil {
		return err
	}
	if p.parts == nil {
		if err := p.build(false); err != nil {
			return err
		}
	}
	if len(p.parts) == 1 {
		return p.parts[0].run(ctx, direction)
	}
	group, groupCtx := errgroup.WithContext(ctx)
	for _, part := range p.parts {
		group.Go(func() error { return part.run(groupCtx, direction) })
	}
	return group.Wait()
}

func (p *plan) Close() {
	for _, part := range p.parts {
		part.close()
	}
}

// enter keeps the owners of remotes, if they are in this process, from freeing them until leave.
func enter(ctx context.Context, remotes ...*memory.Area) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	for i, area := range remotes {
		if !area.Enter() {
			leave(remotes[:i]...)
			return fault.Errorf(fault.ErrStale, "the peer has deregistered the region, or freed its memory")
		}
	}
	return nil
}

func leave(remotes ...*memory.Area) {
	for _, area := range remotes {
		area.Leave()
	}
}

// checkLengths refuses to write to a file that has shrunk.
func (l *list) checkLengths(direction transport.Direction) error {
	written := l.remotes
	if direction == transport.Get {
		written = l.locals
	}
	for _, area := range written {
		if err := area.CheckLength(); err != nil {
			return err
		}
	}
	return nil
}

// checkOverlaps refuses a piece whose source and destination share bytes, also through two areas.
func (l *list) checkOverlaps() error {
	var local, remote *memory.Area
	var gap int64
	var related bool
	for _, piece := range l.pieces {
		if local != l.locals[piece.Local] || remote != l.remotes[piece.Remote] {
			local, remote = l.locals[piece.Local], l.remotes[piece.Remote]
			gap, related = distance(local, remote)
		}
		if apart := gap + piece.RemoteOffset - piece.LocalOffset; related && max(apart, -apart) < piece.Size {
			return fault.Invalidf("the source and destination of %d bytes overlap, at local offset %d and remote offset %d",
				piece.Size, piece.LocalOffset, piece.RemoteOffset)
		}
	}
	return nil
}

// distance says how far b starts after a, if they lie in one address space or file.
func distance(a, b *memory.Area) (gap int64, ok bool) {
	switch {
	case a.ID == b.ID:
		return 0, true
	case a.File == nil && b.File == nil:
		return int64(b.Address() - a.Address()), true
	case a.File == nil || b.File == nil:
		return 0, false
	}
	infoA, errA := a.File.Stat()
	infoB, errB := b.File.Stat()
	return 0, errA == nil && errB == nil && os.SameFile(infoA, infoB)
}
