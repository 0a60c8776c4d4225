package transfer

import (
	"cmp"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/internal/use"
)

// A binding is a request's pieces, planned on the paths of one session.
type binding struct {
	session *session
	remotes []*remoteRegion
	plans   []transport.Plan
	// pages takes the place of plans for a list that is posted by index. It is nil if the path wants pieces.
	pages transport.PagePlan
	// mapped says that this process does some of the copying, and served that the peer does.
	mapped, served bool
	// users is set on the binding that a prepared list keeps.
	users   *use.Count
	closing sync.Once
}

// A pathList collects the pieces that take one path, and the regions that those use.
type pathList struct {
	transport.List
	// locals and remotes map a request's index to the list's plus 1.
	locals, remotes []uint32
}

// sortByPath gives each piece to the best path for its two regions.
func (r *Request) sortByPath(pieces []transport.Piece, wait bool) ([]pathList, error) {
	s := r.session.Load()
	lists := make([]pathList, len(s.links))
	var list *pathList
	for i, piece := range pieces {
		if i == 0 || piece.Local != pieces[i-1].Local || piece.Remote != pieces[i-1].Remote {
			path, remote, err := s.route(r.ctx, r.locals[piece.Local], r.remotes[piece.Remote], wait)
			if err != nil {
				return nil, err
			}
			if list = &lists[path]; list.Pieces == nil {
				places := make([]uint32, len(r.locals)+len(r.remotes))
				list.locals, list.remotes = places[:len(r.locals)], places[len(r.locals):]
				list.Pieces = make([]transport.Piece, 0, len(pieces)-i)
			}
			if list.locals[piece.Local] == 0 {
				list.Locals = append(list.Locals, r.locals[piece.Local])
				list.locals[piece.Local] = uint32(len(list.Locals))
			}
			if list.remotes[piece.Remote] == 0 {
				list.Remotes = append(list.Remotes, remote)
				list.remotes[piece.Remote] = uint32(len(list.Remotes))
			}
		}
		piece.Local, piece.Remote = list.locals[piece.Local]-1, list.remotes[piece.Remote]-1
		list.Pieces = append(list.Pieces, piece)
		list.Bytes += piece.Size
	}
	return lists, nil
}

// onOnePath returns pieces as they are, if they use all the request's regions and one path is known to serve every pair of those.
func (r *Request) onOnePath(pieces []transport.Piece) (path int, list *transport.List) {
	if len(pieces) == 0 || len(pieces) < len(r.locals)*len(r.remotes) {
		return 0, nil
	}
	list = &transport.List{Locals: r.locals, Remotes: make([]transport.Remote, len(r.remotes)), Pieces: pieces}
	used := make([]bool, len(r.locals)+len(r.remotes))
	for i := range pieces {
		piece := &pieces[i]
		used[piece.Local], used[len(r.locals)+int(piece.Remote)], list.Bytes = true, true, list.Bytes+piece.Size
	}
	if slices.Contains(used, false) {
		return 0, nil
	}
	for i, region := range r.remotes {
		for j, area := range r.locals {
			found, remote, err := r.session.Load().route(r.ctx, area, region, false)
			if err != nil || i+j > 0 && found != path {
				return 0, nil
			}
			path, list.Remotes[i] = found, remote
		}
	}
	return path, list
}

// bindOwn is bind for one use of pieces that stay as they are until the request ends, and so need no copy.
func (r *Request) bindOwn(pieces []transport.Piece, wait bool) (*binding, error) {
	path, list := r.onOnePath(pieces)
	if list == nil {
		return r.bind(pieces, false, wait)
	}
	s := r.session.Load()
	plan, err := s.links[path].Plan(list, false)
	if err != nil {
		return nil, err
	}
	b := &binding{session: s, remotes: r.remotes}
	b.add(plan, list)
	return b, nil
}

// bind plans a copy of pieces of the regions that the request has entered.
func (r *Request) bind(pieces []transport.Piece, reused, wait bool) (*binding, error) {
	lists, err := r.sortByPath(pieces, wait)
	if err != nil {
		return nil, err
	}
	s := r.session.Load()
	b := &binding{session: s, remotes: r.remotes}
	for path := range lists {
		if lists[path].Pieces == nil {
			continue
		}
		plan, err := s.links[path].Plan(&lists[path].List, reused)
		if err != nil {
			b.closePlans()
			return nil, err
		}
		b.add(plan, &lists[path].List)
	}
	if reused {
		b.keep()
	}
	return b, nil
}

// keep makes the binding one that a prepared list keeps.
func (b *binding) keep() *binding {
	b.users = use.New()
	b.session.mu.Lock()
	defer b.session.mu.Unlock()
	b.session.kept[b] = struct{}{}
	return b
}

func (b *binding) add(plan transport.Plan, list *transport.List) {
	mapped := list.Remotes[0].Mapped() != nil
	b.plans, b.mapped, b.served = append(b.plans, plan), b.mapped || mapped, b.served || !mapped
}

// start moves the binding's bytes for a request, which has entered it if it is kept.
func (b *binding) start(r *Request, direction transport.Direction) {
	done := func(err error) {
		if err != nil && r.writes && b.served {
			b.session.endpoint.agent.fence.note(b.session)
		}
		if b.users == nil {
			b.closePlans()
		} else {
			b.users.Leave()
		}
		r.moved(err)
	}
	if b.mapped && !b.expected() {
		r.handedOn.Store(true)
	}
	switch len(b.plans) {
	case 0:
		done(nil)
	case 1:
		b.plans[0].Start(r.ctx, direction, done)
	default:
		each := afterAll(len(b.plans), done)
		for _, plan := range b.plans {
			plan.Start(r.ctx, direction, each)
		}
	}
}

func (b *binding) expected() bool {
	plan, ok := b.plans[0].(transport.Expectant)
	return ok && len(b.plans) == 1 && plan.Expected()
}

// afterAll returns a function whose last of n calls calls done, with the first error.
func afterAll(n int, done func(error)) func(error) {
	var mu sync.Mutex
	var failure error
	return func(err error) {
		mu.Lock()
		n, failure = n-1, cmp.Or(failure, err)
		last := n == 0
		mu.Unlock()
		if last {
			done(failure)
		}
	}
}

func (b *binding) closePlans() {
	for _, plan := range b.plans {
		plan.Close()
	}
	if b.pages != nil {
		b.pages.Close()
	}
}

// close waits for the requests that use a kept binding.
func (b *binding) close() {
	b.closing.Do(func() {
		<-b.users.End()
		b.closePlans()
		b.session.mu.Lock()
		defer b.session.mu.Unlock()
		delete(b.session.kept, b)
	})
}
