package transfer

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

var errRegionClosed = fault.Errorf(ErrClosed, "a local region of the request is deregistered")

// A Region is registered memory, or a registered file.
// It may have 0 bytes, and then counts as host memory.
type Region struct {
	agent *Agent
	area  *memory.Area
	// free gives back memory that the agent allocated.
	free func() error

	deregistering sync.Once
	// gone closes when nothing can touch the memory any more, or failure says why that is not known.
	gone    chan struct{}
	failure error

	mu     sync.Mutex
	grants map[*grant]struct{}
}

// Register registers device, managed or pinned memory. It has to stay allocated until the region is closed.
// The first region on a GPU loads kernels, which may wait for running ones.
func (a *Agent) Register(m device.Memory, access Access) (*Region, error) {
	if a.zero() {
		return nil, errNoAgent
	}
	if _, err := m.Slice(0, 0); err != nil {
		return nil, fmt.Errorf("register: %w", err)
	}
	kind, backing, err := a.engine.Adopt(m)
	if err != nil {
		return nil, fmt.Errorf("register: %w", err)
	}
	return a.add(kind, backing, m.Size(), access, nil)
}

// RegisterBytes registers ordinary host memory, which has to be writable unless it is only ever a source.
// Another process on this host reaches it over TCP; memory from [Agent.Alloc] it can map.
func (a *Agent) RegisterBytes(b []byte, access Access) (*Region, error) {
	return a.add(memory.Host, memory.Backing{Bytes: b}, int64(len(b)), access, nil)
}

// RegisterFile registers a regular file at its present length. It has to stay open until the region is closed.
// Bytes that are put there are visible to readers, and durable only after the file's Sync.
func (a *Agent) RegisterFile(file *os.File, access Access) (*Region, error) {
	info, err := file.Stat()
	if err != nil {
		return nil, fault.Invalidf("register a file: %v", err)
	}
	flags, err := unix.FcntlInt(file.Fd(), unix.F_GETFL, 0)
	switch mode := flags & unix.O_ACCMODE; {
	case err != nil:
		return nil, fault.Invalidf("register %q: %v", file.Name(), err)
	case !info.Mode().IsRegular():
		return nil, fault.Invalidf("register %q: it is not a regular file", file.Name())
	case flags&(unix.O_APPEND|unix.O_DIRECT) != 0:
		return nil, fault.Invalidf("register %q: O_APPEND and O_DIRECT do not allow writes at every offset", file.Name())
	case access&WriteOnly != 0 && mode == unix.O_RDONLY, access&ReadOnly != 0 && mode == unix.O_WRONLY:
		return nil, fault.Invalidf("register %q for %s access: it was not opened for that", file.Name(), access)
	}
	return a.add(memory.File, memory.Backing{File: file}, info.Size(), access, nil)
}

// Alloc allocates and registers zeroed host memory, which peers on this host can map. Closing the region frees it.
// Each such region takes a file descriptor, so mind ulimit -n.
func (a *Agent) Alloc(ctx context.Context, size int64, access Access) (*Region, error) {
	return a.alloc(ctx, nil, device.Local, size, access)
}

// AllocOn is Alloc for a kind of a device's memory. GPU memory is pooled if TELPHER_POOL says so.
func (a *Agent) AllocOn(ctx context.Context, dev *device.Device, kind device.Kind, size int64, access Access) (*Region, error) {
	if dev == nil {
		return nil, fault.Invalidf("allocate on a nil device")
	}
	return a.alloc(ctx, dev, kind, size, access)
}

func (a *Agent) alloc(ctx context.Context, dev *device.Device, kind device.Kind, size int64, access Access) (*Region, error) {
	if a.zero() {
		return nil, errNoAgent
	}
	if err := checkRegion(size, access); err != nil {
		return nil, err
	}
	if size == 0 {
		return a.RegisterBytes(nil, access)
	}
	ctx, cancel := a.bounded(ctx)
	defer cancel()
	found, backing, free, err := a.engine.Alloc(ctx, dev, kind, size)
	if err != nil {
		return nil, fmt.Errorf("allocate a region of %d bytes: %w", size, err)
	}
	r, err := a.add(found, backing, size, access, free)
	if err != nil {
		return nil, errors.Join(err, free())
	}
	return r, nil
}

func checkRegion(size int64, access Access) error {
	if size < 0 || size > maxBytes {
		return fault.Invalidf("a region of %d bytes: want 0 to %d", size, int64(maxBytes))
	}
	if access > ReadWrite {
		return fault.Invalidf("a region for %s", access)
	}
	return nil
}

func (a *Agent) add(kind memory.Kind, backing memory.Backing, size int64, access Access, free func() error) (*Region, error) {
	if a.zero() {
		return nil, errNoAgent
	}
	if err := checkRegion(size, access); err != nil {
		return nil, err
	}
	if size == 0 {
		// No driver has to cope with nothing.
		kind, backing = memory.Host, memory.Backing{Bytes: []byte{}}
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, errAgentClosed
	}
	if len(a.regions) >= limit.Regions {
		return nil, fault.Errorf(ErrLimit, "the agent has %d regions; register larger ones, and use spans of them", limit.Regions)
	}
	var id uint64
	for id == 0 || a.regions[id] != nil {
		var random [8]byte
		rand.Read(random[:])
		id = binary.LittleEndian.Uint64(random[:])
	}
	area := memory.NewArea(memory.Description{ID: id, Size: size, Kind: kind, Access: memory.Access(access)}, backing)
	r := &Region{agent: a, area: area, free: free, gone: make(chan struct{}), grants: map[*grant]struct{}{}}
	a.regions[id] = r
	return r, nil
}

func (a *Agent) region(id uint64) *Region {
	a.mu.RLock()
	defer a.mu.RUnlock()
	return a.regions[id]
}

func (a *Agent) area(id uint64) *memory.Area {
	if r := a.region(id); r != nil {
		return r.area
	}
	return nil
}

// Key returns the region's name in spans. Peers need it, and the agent's address.
func (r *Region) Key() Key {
	if r.zero() {
		return Key{}
	}
	return Key{r.agent.control.Hello.Incarnation, r.area.Description}
}

// Size returns the length in bytes.
func (r *Region) Size() int64 { return r.Key().Size() }

// Span is [Key.Span] of the region's key.
func (r *Region) Span(offset, size int64) Span { return r.Key().Span(offset, size) }

// Bytes returns the memory itself, valid until Close, or nil if the host cannot touch it or the region is closed.
func (r *Region) Bytes() []byte {
	switch {
	case r.zero() || r.area.Life().Err() != nil:
		return nil
	case r.area.Bytes != nil:
		return r.area.Bytes
	}
	return r.area.Memory.Bytes()
}

// Memory returns the memory as its device knows it, or the zero Memory if no device does. Do not free what the agent allocated.
func (r *Region) Memory() device.Memory {
	if r.zero() {
		return device.Memory{}
	}
	return r.area.Memory
}

// Close deregisters the region. Its key is stale at once, and requests that use it, here or at a peer, are cancelled.
//
// Once Close has returned nil, nothing touches the memory. It fails if ctx ends while a peer that has mapped the
// memory neither lets go of it nor exits, as a stopped process does. That peer may still write, so keep the
// memory until another Close succeeds. Memory that the agent allocated is freed when that is safe.
func (r *Region) Close(ctx context.Context) error {
	if r.zero() {
		return nil
	}
	r.deregister()
	ctx, cancel := r.agent.bounded(ctx)
	defer cancel()
	select {
	case <-r.gone:
	case <-ctx.Done():
	}
	if isClosed(r.gone) {
		return r.failure
	}
	return fmt.Errorf("deregister %d bytes of %s memory: still in use by %s: %w", r.area.Size, r.area.Kind, r.holder(), context.Cause(ctx))
}

// deregister makes the key stale, and takes the region from its users in the background.
func (r *Region) deregister() {
	r.deregistering.Do(func() {
		a := r.agent
		a.mu.Lock()
		delete(a.regions, r.area.ID)
		a.leaving[r] = struct{}{}
		a.mu.Unlock()
		unused, key := r.area.End(), r.Key()
		for _, e := range a.openEndpoints() {
			e.cancelIf(errRegionClosed, func(q *Request) bool { return !q.landed.Load() && slices.Contains(q.localKeys, key) })
		}
		// With nothing to wait for, even a Close whose context has ended succeeds.
		if isClosed(unused) && len(r.openGrants()) == 0 && r.free == nil {
			r.leave(unused)
		} else {
			go r.leave(unused)
		}
	})
}

func (r *Region) leave(unused <-chan struct{}) {
	r.failure = r.withdrawGrants()
	<-unused
	if r.failure == nil && r.free != nil {
		r.failure = r.free()
	}
	r.agent.mu.Lock()
	delete(r.agent.leaving, r)
	r.agent.mu.Unlock()
	close(r.gone)
}
