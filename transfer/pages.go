package transfer

import (
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// gpuPageBytes returns the size of every descriptor of two sides in devices' memory, or 0 if they are not like that.
func gpuPageBytes(local, remote *side) int64 {
	if len(local.descriptors) == 0 || len(remote.descriptors) == 0 {
		return 0
	}
	size := local.descriptors[0].size
	for _, s := range []*side{local, remote} {
		if slices.ContainsFunc(s.keys, func(key Key) bool { return !key.region.OnDevice() }) ||
			slices.ContainsFunc(s.descriptors, func(d descriptor) bool { return d.size != size }) {
			return 0
		}
	}
	return size
}

// choose copies many indices straight to where the GPU fetches them, once it has expanded some of this list's.
func (l *List) choose(chosen Selection) (*selection, error) {
	var room *memory.Stage
	count := len(chosen.Local) + len(chosen.Remote)
	if b := l.pages.Load(); b != nil && b.pages != nil && count > 2*quickDescriptors && b.users.Enter() {
		defer b.users.Leave() // The room goes with the agent. Past this call, only a request that is in flight touches it.
		room = b.pages.Room(count)
	}
	return choose(l.local, l.remote, chosen, room)
}

// moveChosen starts a selection that is long, or has indices on a device. It may wait.
func (l *List) moveChosen(r *Request, direction transport.Direction) error {
	chosen := r.selection
	if count := chosen.local.count(); l.pageBytes > 0 && count > 0 && count == chosen.remote.count() {
		if moved, err := l.movePages(r, direction); moved || err != nil {
			return err
		}
		r.leave()
	}
	if err := chosen.fetch(r.ctx, l.endpoint.agent.engine); err != nil {
		return err
	}
	return r.move(direction, chosen, true)
}

// movePages gives the indices to the path as they are, if it takes them.
func (l *List) movePages(r *Request, direction transport.Direction) (moved bool, err error) {
	if err := l.remote.allow(direction); err != nil {
		return false, err
	}
	if err := r.enter(true); err != nil {
		return false, err
	}
	b, err := l.enterKept(r, &l.pages, true, func() (*binding, error) { return l.bindPages(r) })
	if err != nil {
		return false, err
	}
	var sides [2]memory.Indices
	takes := b.pages != nil
	for i, p := range r.selection.pickers() {
		if sides[i].OnGPU = p.on; p.on != (device.Memory{}) {
			takes = takes && b.pages.Reaches(p.on)
		} else if !p.all {
			sides[i].Checked, sides[i].In = p.indices, r.selection.room
		}
	}
	if takes {
		err = r.selection.holding(func() error { return b.pages.Move(r.ctx, direction, sides, r.selection.local.count()) })
	}
	if b.users.Leave(); takes {
		r.moved(err)
	}
	return takes, nil
}

// bindPages returns a binding without pages unless one path takes them all by index.
func (l *List) bindPages(r *Request) (*binding, error) {
	s := r.session.Load()
	b := &binding{session: s, remotes: r.remotes}
	pages := &transport.Pages{Locals: r.locals, Local: l.local.places, Remote: l.remote.places, Bytes: l.pageBytes}
	var paths []int
	for _, region := range r.remotes {
		path, remote, err := s.route(r.ctx, r.locals[0], region, true)
		if err != nil {
			return nil, err
		}
		paths, pages.Remotes = append(paths, path), append(pages.Remotes, remote)
	}
	if indexer, ok := s.links[paths[0]].(transport.Indexer); ok && len(slices.Compact(paths)) == 1 {
		var err error
		if b.pages, err = indexer.PlanPages(pages); err != nil {
			return nil, err
		}
	}
	return b.keep(), nil
}

func (s *side) places(yield func(key uint32, offset int64) bool) {
	for _, d := range s.descriptors {
		if !yield(d.key, d.offset) {
			return
		}
	}
}
