package owner

import (
	"context"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A pinned chunk that no directory has yet stays in the arena, within the shares that pins have on a host without directories.

// ramBytes returns what all pins keep in the arena, and one tenant's.
func (s *pins) ramBytes(tag proto.Tenant) (all, own int64) {
	if s.place == inRAM {
		return s.bytes, s.byTenant[tag].Bytes
	}
	return s.unfiled, s.unfiledByTenant[tag]
}

// keep reports whether a pin keeps an entry in a place.
func (s *pins) keep(e *entry, place int) bool {
	return e.is(pinned) && (place == s.place || place == inRAM && s.unfiled > 0 && s.byName[pinName{e.shelf, e.key}].unfiled > 0)
}

func (s *pins) countUnfiled(p *pin, bytes int64) {
	if change, tag := bytes-p.unfiled, p.shelf.Value().Tenant; change != 0 {
		p.unfiled, s.unfiled = bytes, s.unfiled+change
		if s.unfiledByTenant[tag] += change; s.unfiledByTenant[tag] == 0 {
			delete(s.unfiledByTenant, tag)
		}
	}
}

// file queues the writes that a pinned entry lacks, and settles it.
func (s *pins) file(e *entry) {
	o := s.owner
	if shelf := o.index.shelf(e.shelf.Value()); s.place == onDisk && e.lacksFile() {
		o.rewrite(e, &shelf, origin{client: o.clients.own, label: o.identities.byStem[shelf.Namespace.Stem()].name()})
	}
	o.settle(e)
}

// fileAll is their part of a directory's tick.
func (s *pins) fileAll() {
	if s.unfiled == 0 {
		return
	}
	for _, p := range slices.Collect(s.order.All) {
		if p.unfiled > 0 {
			s.file(s.find(p.pinName))
		}
	}
}

// awaitKept waits for the writes of those that the arena has no share for, and fails if nothing keeps one of them then.
func (s *pins) awaitKept(ctx context.Context, names []pinName) error {
	loose := slices.DeleteFunc(slices.Clone(names), func(name pinName) bool {
		e := s.find(name)
		return e == nil || !e.lacksFile() || s.keep(e, inRAM)
	})
	if len(loose) == 0 {
		return nil
	} else if err := s.owner.backlog.await(ctx); err != nil {
		return err
	}
	loose = slices.DeleteFunc(loose, func(name pinName) bool {
		e := s.find(name)
		return e != nil && (e.onDisk != 0 && !e.lacksFile() || s.keep(e, inRAM))
	})
	if len(loose) > 0 {
		return fmt.Errorf("%w: %d of the pinned chunks may be lost: no directory takes them now, and pins have their share of the RAM", proto.ErrLimit, len(loose))
	}
	return nil
}
