package buffer

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/buffer/internal/ranges"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

// A storage is the memory behind a buffer and its sub-buffers.
type storage struct {
	context *Context
	size    int64
	freed   *Event
	// A resident storage, an alias or a pinned one, is current only in its host
	// replica. A device works on that in place, or else on a mirror that is
	// refreshed before each operation and written back after it.
	resident bool
	borrowed ranges.Range // the addresses of the caller's memory
	lender   *replica     // imported memory that goes back to the caller

	// Under the context's lock.
	handles    int // buffers with a reference
	pending    int // uses by operations that are not over
	claimLists []claimList
	mappings   []*Mapping

	mu       sync.Mutex // guards the maps, here and in the replicas, and their places
	replicas []replica  // one for each device, and then the host's
	faults   ranges.Map[*fault]
}

// A replica is one copy of a storage. Bytes that were never written are stale
// nowhere, and lost ones everywhere.
type replica struct {
	place
	stale   ranges.Map[bool]
	mirror  bool
	release func() error
	filling sync.Mutex // held to allocate it, or to migrate into it
}

// A place is a device's memory, or host bytes, or both.
type place struct {
	member int // whose memory it is
	memory device.Memory
	bytes  []byte        // only where the CPU is the best way to reach them
	owner  device.Memory // of the bytes, unless they are Go's or the caller's
}

// holding runs work while memory, if there is any, stays allocated. A device that
// is closed too early would otherwise unmap it under the CPU.
func holding(memory device.Memory, work func() error) error {
	if memory != (device.Memory{}) {
		release, err := gpu.Memory(memory).Hold()
		if err != nil {
			return err
		}
		defer release()
	}
	return work()
}

func (p place) onDevice() bool { return p.memory != device.Memory{} }

func (p place) exists() bool { return p.onDevice() || p.bytes != nil }

func (c *Context) placeOf(member int, memory device.Memory) place {
	p := place{member: member, memory: memory}
	if c.members[member].can.HostMemory {
		p.bytes, p.owner = memory.Bytes(), memory
	}
	return p
}

func addressesOf(b []byte) ranges.Range {
	start := int64(uintptr(unsafe.Pointer(unsafe.SliceData(b))))
	return ranges.Range{Start: start, End: start + int64(len(b))}
}

func (s *storage) host() *replica { return &s.replicas[len(s.replicas)-1] }

func (s *storage) whole() shape { return span(0, s.size) }

func (c *Context) newStorage(size int64, opts Options) (*storage, error) {
	s := &storage{
		context: c, size: size, freed: &Event{done: make(chan struct{})}, handles: 1,
		resident: opts.Pinned || opts.Alias != nil, replicas: make([]replica, len(c.members)+1),
	}
	current, err := s.adopt(opts)
	if err != nil {
		return nil, err
	}
	if current != nil {
		s.wrote(current, s.whole())
	} else {
		s.host().stale.Set(s.whole().bounds(), true)
	}
	if err := c.admit(s); err != nil {
		if opts.Pinned {
			err = errors.Join(err, s.host().release())
		}
		return nil, err
	}
	return s, nil
}

// adopt sets up the replica that holds the first contents, if there is one.
func (s *storage) adopt(opts Options) (*replica, error) {
	switch host := s.host(); {
	case opts.Pinned:
		return host, s.pin(opts.Data)
	case opts.Alias != nil:
		host.bytes, s.borrowed = opts.Alias, addressesOf(opts.Alias)
		return host, nil
	case opts.Data != nil:
		host.bytes = bytes.Clone(opts.Data)
		return host, nil
	case opts.Import != device.Memory{}:
		return s.adoptMemory(opts.Import, opts.Owned)
	}
	return nil, nil
}

// pin prefers the pinned memory of a GPU that can work on it in place.
func (s *storage) pin(contents []byte) error {
	members := s.context.members
	i := max(0, slices.IndexFunc(members, func(m member) bool { return m.can.Pointers && !m.can.HostMemory }))
	block, err := s.context.alloc(i, device.Pinned, s.size)
	if err != nil {
		return err
	}
	host := s.host()
	host.bytes, host.owner = block.Memory().Bytes(), block.Memory()
	host.release = func() error { return members[i].allocator.Free(block) }
	copy(host.bytes, contents)
	for j, m := range members {
		if m.driver == members[i].driver && m.can.Pointers {
			s.replicas[j].place = s.context.placeOf(j, block.Memory())
		}
	}
	return nil
}

func (s *storage) adoptMemory(memory device.Memory, owned bool) (*replica, error) {
	if _, err := memory.Slice(0, s.size); err != nil {
		return nil, err
	}
	if owned && !gpu.Memory(memory).Whole() {
		return nil, detail(ErrFlags, "Owned, but the %d bytes of Import are only part of an allocation", s.size)
	}
	i, err := s.context.indexOf(memory.Device())
	if err != nil {
		return nil, err
	}
	s.borrowed = ranges.Range{Start: int64(memory.Address()), End: int64(memory.Address()) + s.size}
	r := &s.replicas[i]
	r.place = s.context.placeOf(i, memory)
	if owned {
		r.release = memory.Free
	} else {
		s.lender = r
	}
	return r, nil
}

func (c *Context) admit(s *storage) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		return closed("context")
	}
	if s.borrowed.End > 0 {
		if !c.borrowed.All(s.borrowed, false) {
			return detail(ErrOverlap, "the %d bytes at %#x are another buffer's, in part or whole: use Sub", s.size, s.borrowed.Start)
		}
		c.borrowed.Set(s.borrowed, true)
	}
	c.stores[s] = struct{}{}
	c.alive.Add(1)
	return nil
}

// allocate gives a device its replica, unless it has one.
func (s *storage) allocate(i int) error {
	r, m := &s.replicas[i], s.context.members[i]
	r.filling.Lock()
	defer r.filling.Unlock()
	if r.exists() {
		return nil
	}
	var memory device.Memory
	if s.resident && m.can.Pointers {
		var err error
		// Some memory, such as a mapped ext4 file, cannot be registered.
		if memory, err = m.device.Register(s.host().bytes); err == nil {
			r.release = memory.Free
		}
	}
	inPlace := r.release != nil
	if !inPlace {
		block, err := s.context.alloc(i, device.Local, s.size)
		if err != nil {
			return err
		}
		memory, r.release = block.Memory(), func() error { return m.allocator.Free(block) }
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	r.place, r.mirror = s.context.placeOf(i, memory), s.resident && !inPlace
	return nil
}

// unused, retire and freeInBackground need the context's lock.
func (s *storage) unused() bool { return s.handles+s.pending+len(s.mappings) == 0 }

// retire reports whether the caller is the one who has to free the storage.
func (s *storage) retire() bool {
	_, listed := s.context.stores[s]
	delete(s.context.stores, s)
	return listed
}

func (s *storage) freeInBackground() {
	if s.retire() {
		s.context.inBackground(s.free)
	}
}

func (s *storage) free() (err error) {
	c := s.context
	defer c.alive.Done()
	if s.lender != nil {
		m := newMover(c)
		err = errors.Join(s.refresh(m, s.lender, s.whole()), m.close())
	}
	for _, m := range s.mappings { // only when the context closes
		err = errors.Join(err, m.dropMemory())
	}
	for i := range s.replicas {
		if release := s.replicas[i].release; release != nil {
			err = errors.Join(err, release())
		}
	}
	s.replicas = nil
	if s.borrowed.End > 0 {
		c.mu.Lock()
		c.borrowed.Set(s.borrowed, false)
		c.mu.Unlock()
	}
	s.freed.finish(err)
	return err
}
