package sim

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// bequeath is the old server's side of a replacement. The host's next start is the new one's.
func (h *host) bequeath() {
	r := h.run
	h.run = nil
	r.proceed()
	h.in(r.process, func() { r.owner.Freeze(context.Background()) })
	r.hangUp()
	h.in(r.process, func() { h.predecessor, h.predecessorsRun = r.owner.Bequeath(context.Background()), r })
	r.die()
}

// inherit checks the first invariant across owners: the new arena has no memory that a client of the old one can still touch.
func (r *run) inherit() {
	h, old := r.host, r.host.predecessorsRun
	for page, users := range old.touching {
		extent := arena.Extent{Offset: int64(page) * proto.PageBytes, Size: proto.PageBytes}
		if users != 0 && r.arena.Contains(extent) && &r.arena.Slice(extent)[0] == &old.arena.Slice(extent)[0] {
			h.failf("page %d of the arena is inherited while a client can still touch it", page)
		}
	}
	h.in(r.process, func() { h.faults["chunk inherited"] += int64(r.owner.Inherit()) })
	h.predecessor.Arena.Release()
	h.predecessor, h.predecessorsRun = nil, nil
}

// replace gives the new owner another size of RAM half of the time.
func (s *storm) replace(h *host) bool {
	return s.restart(h, func() {
		if h.bequeath(); s.oneIn(2) {
			h.config.RAMBytes = s.anyRAMBytes()
		}
	})
}

func (s *storm) anyRAMBytes() int64 { return s.scale * pick[int64](s.kernel, 192<<10, 512<<10, 1<<20) }
