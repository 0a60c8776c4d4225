package buffer

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
)

const maxMappings = 4096

// MapMode says what the caller does with a mapping.
type MapMode int

// MapRead and MapWrite may be combined.
const (
	MapRead       MapMode = 1 << iota
	MapWrite              // the caller sees the contents, and may change any of them
	MapInvalidate         // the caller sees undefined bytes, and writes all of them
)

// A Mapping lends the caller a range of a buffer, from when its event is done
// until [Queue.Unmap]. Meanwhile an operation that writes the range, or that reads
// it while it is mapped for writing, is refused with [ErrMapped].
// A buffer can have 4,096 at a time.
type Mapping struct {
	use      use
	exported *Queue // nil if it is in host memory
	event    *Event
	ended    atomic.Bool

	// Final once the event is done.
	view place
	free func() error
}

// Map lends size bytes of b in host memory: those of a pinned buffer or an alias
// themselves, or else a pinned copy. Unless it returns an error, the mapping must
// be unmapped, even if its event fails.
func (q *Queue) Map(ctx context.Context, b *Buffer, offset, size int64, mode MapMode, order Order) (*Mapping, *Event, error) {
	area, err := checkSpan(offset, size, b.Size())
	m := &Mapping{use: b.use(area, 0)}
	return q.lend(ctx, m, mode, &operation{name: "map", hostSide: true, perform: func(mv *mover, uses []use) error {
		return m.openOnHost(mv, &uses[0], q.member)
	}}, order, err)
}

// Export is [Queue.Map] for the buffer's native memory on the queue's device.
// Before unmapping it, on a queue of that device, let all work on it finish.
func (q *Queue) Export(ctx context.Context, b *Buffer, mode MapMode, order Order) (*Mapping, *Event, error) {
	m := &Mapping{use: b.use(span(0, b.Size()), 0), exported: q}
	return q.lend(ctx, m, mode, &operation{name: "export", perform: func(_ *mover, uses []use) error {
		m.view.memory = uses[0].memory()
		return nil
	}}, order, nil)
}

func (q *Queue) lend(ctx context.Context, m *Mapping, how MapMode, op *operation, order Order, err error) (*Mapping, *Event, error) {
	switch how {
	case MapRead:
		m.use.mode = reads
	case MapWrite, MapRead | MapWrite:
		m.use.mode = reads | excludes
	case MapInvalidate, MapInvalidate | MapWrite:
		m.use.mode = excludes
	default:
		err = firstOf(err, detail(ErrFlags, "map mode %d: want read, write, both, or invalidate", how))
	}
	op.uses, op.borrows = []use{m.use}, true
	op.admit = func() error {
		s := m.use.buffer.store
		if len(s.mappings) == maxMappings {
			return invalid("the buffer has %d mappings already", maxMappings)
		}
		s.mappings, m.event = append(s.mappings, m), op.event
		return nil
	}
	event, err := q.enqueue(ctx, op, order, firstOf(q.check(m.use.buffer), err))
	if err == nil {
		return m, event, nil
	}
	if m.event != nil { // it failed or was withdrawn, and so holds no memory
		q.context.mu.Lock()
		defer q.context.mu.Unlock()
		if s := m.use.buffer.store; !q.context.closed && m.end() && s.unused() {
			s.freeInBackground()
		}
	}
	return nil, event, err
}

func (m *Mapping) openOnHost(mv *mover, u *use, member int) error {
	s := u.buffer.store
	if bounds := u.area.bounds(); s.resident {
		return holding(s.host().owner, func() error {
			m.view.bytes = s.host().bytes[bounds.Start:bounds.End:bounds.End]
			return nil
		})
	}
	allocator := s.context.members[member].allocator
	block, err := s.context.alloc(member, device.Pinned, u.area.width)
	if err != nil {
		return err
	}
	view := place{bytes: block.Memory().Bytes(), owner: block.Memory()}
	if u.mode&reads != 0 {
		if err := mv.exchangeView(u, view); err != nil {
			return firstOf(err, allocator.Free(block))
		}
	}
	m.view, m.free = view, func() error { return allocator.Free(block) }
	return nil
}

func (m *mover) exchangeView(u *use, view place) error {
	return holding(view.owner, func() error { return m.exchange(u, view.bytes, span(0, u.area.width)) })
}

// Bytes returns the range of a [Queue.Map]. It is nil before the event is done,
// if that failed, and after Unmap, from when the slice must not be used.
func (m *Mapping) Bytes() []byte { return m.lent().bytes }

// Memory is Bytes for a [Queue.Export]. The buffer still owns it.
func (m *Mapping) Memory() device.Memory { return m.lent().memory }

func (m *Mapping) lent() place {
	if m == nil || m.event == nil || !m.event.over.Load() || m.ended.Load() {
		return place{}
	}
	return m.view
}

// Unmap ends a mapping, and makes the caller's changes the buffer's contents. It
// does so even if a dependency fails, which its event then reports.
func (q *Queue) Unmap(ctx context.Context, m *Mapping, order Order) (*Event, error) {
	op := &operation{name: "unmap", unmaps: m}
	if m == nil || m.event == nil {
		return q.enqueue(ctx, op, order, invalid("a mapping that no queue made"))
	}
	err := q.check(m.use.buffer)
	if err == nil && m.exported != nil && m.exported.member != q.member {
		err = invalid("the memory was exported on %s", q.context.members[m.exported.member].device.Info().Name)
	}
	op.uses, op.follows, op.hostSide = []use{m.use}, []*Event{m.event}, m.exported == nil
	if op.uses[0].mode = 0; m.use.mode.exclusive() {
		op.uses[0].mode = writes
	}
	op.admit = func() error {
		if !m.end() {
			return closed("mapping")
		}
		return nil
	}
	op.perform = func(mv *mover, uses []use) error {
		if u := &uses[0]; m.free != nil && u.mode == writes {
			return mv.exchangeView(u, m.view)
		}
		return nil
	}
	return q.enqueue(ctx, op, order, err)
}

// end reports whether the mapping was open. It needs the context's lock.
func (m *Mapping) end() bool {
	if m.ended.Swap(true) {
		return false // and its storage may be being freed, without the lock
	}
	s := m.use.buffer.store
	s.mappings = slices.DeleteFunc(s.mappings, func(other *Mapping) bool { return other == m })
	return true
}

// dropUseless keeps the unmap of a map that failed from writing anything.
func (m *Mapping) dropUseless(unmap *operation) {
	if m.event.err != nil {
		unmap.uses[0].mode = 0
	}
}

func (m *Mapping) dropMemory() error {
	if m.ended.Store(true); m.free == nil {
		return nil
	}
	return m.free()
}

func (m *Mapping) dropInBackground() {
	if c := m.use.buffer.store.context; m.free != nil {
		c.inBackground(m.dropMemory)
	}
}

// checkUnmapped needs the context's lock.
func (s *storage) checkUnmapped(u use) error {
	for _, m := range s.mappings {
		if lent := m.use.area; (u.mode.exclusive() || m.use.mode.exclusive()) && u.area.touches(lent.bounds()) {
			return detail(ErrMapped, "%d bytes at offset %d of the whole buffer", lent.width, lent.offset)
		}
	}
	return nil
}
