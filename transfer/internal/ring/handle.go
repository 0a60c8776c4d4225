package ring

import (
	"context"
	"slices"
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/internal/use"
)

// An Entry is a pair of descriptors, or an inline one, which has no local half.
type Entry struct {
	// Piece is how the proxy names it.
	Piece transport.Piece
	// Local and Remote are where the kernel sees it. Remote is 0 if the proxy has to carry it, and Local if it also has to fetch it.
	Local, Remote uintptr
	Access        memory.Access
}

// A Spec describes a request.
type Spec struct {
	Device        device.Info
	Can           gpu.Capabilities // of the device
	Pairs, Inline []Entry
	// RingCommands is a power of two.
	Channels, RingCommands int
	// OneGPU says that all the memory is known to be the device's own.
	OneGPU bool
}

// Direct reports whether the request needs no proxy.
func (s *Spec) Direct() bool {
	proxied := func(e Entry) bool { return e.Remote == 0 }
	return !slices.ContainsFunc(s.Pairs, proxied) && !slices.ContainsFunc(s.Inline, proxied)
}

// A Handle is a request as kernels see it.
type Handle struct {
	// Value is what a kernel is given.
	Value uint64

	home   *home
	spec   Spec
	table  []descriptor
	blocks []block
	// channels is empty if the request is direct.
	channels []*channel
	workers  sync.WaitGroup
	flushes  *use.Count
	// allowUnmapping is called once no kernel can be waiting for the request.
	allowUnmapping func()

	mu sync.Mutex
	// mirror is nil once the slot may be another's. mistake then has what it held.
	mirror  *mirror
	mistake Status
}

// hostChannels maps a handle of the host device to its channels, so that its kernels can wake them.
var hostChannels sync.Map

// Open makes a handle. Unless the request is direct, the caller then has to Serve it.
func Open(ctx context.Context, spec Spec) (*Handle, error) {
	home, err := homeOf(spec.Device, spec.Can)
	if err != nil {
		return nil, err
	}
	h := &Handle{home: home, spec: spec, flushes: use.New(), allowUnmapping: func() {}}
	select {
	case last := <-home.vacant:
		h.Value = last + 1<<addressBits
	default:
		return nil, fault.Errorf(fault.ErrLimit, "%s has %d open requests for kernels", spec.Device.Name, MaxHandles)
	}
	if err := h.fill(ctx); err != nil {
		h.free()
		return nil, err
	}
	if spec.Can.GoKernels {
		hostChannels.Store(h.Value, h.channels)
	} else {
		h.allowUnmapping = memory.KernelsMayWait()
	}
	return h, nil
}

// fill writes the tables, then the slot, and last the state that admits kernels.
func (h *Handle) fill(ctx context.Context) (err error) {
	slots := []slot{{request: h.describe()}}
	s := &slots[0]
	if s.request.descriptors, err = h.upload(ctx, bytesOf(h.table)); err != nil {
		return err
	}
	if !h.spec.Direct() {
		if s.request.rings, err = h.makeRings(ctx); err != nil {
			return err
		}
	}
	h.mirror, s.mirror = h.home.mirror(h.Value)
	h.mirror.mistake.Store(0)
	h.mirror.state.Store(openState(h.Value))
	const start = int64(unsafe.Offsetof(s.request))
	if err := h.home.write(h.home.slots, h.home.offset(h.Value)+start, bytesOf(slots)[start:]); err != nil {
		return err
	}
	return h.home.setState(h.home.slots, h.home.offset(h.Value), openState(h.Value))
}

func (h *Handle) describe() request {
	spec := &h.spec
	r := request{
		pairs: uint32(len(spec.Pairs)), inlines: uint32(len(spec.Inline)), ringCommands: uint32(spec.RingCommands),
		channels: uint16(spec.Channels), rights: uint8(memory.Read | memory.Write),
	}
	if !spec.OneGPU {
		r.flags |= beyondDevice
	}
	h.table = make([]descriptor, 0, len(spec.Pairs)+len(spec.Inline))
	for _, entries := range [][]Entry{spec.Pairs, spec.Inline} {
		for _, e := range entries {
			h.table = append(h.table, descriptor{local: uint64(e.Local), remote: uint64(e.Remote), size: uint64(e.Piece.Size), rights: uint32(e.Access)})
		}
	}
	for _, e := range spec.Pairs {
		if r.rights &= uint8(e.Access); e.Remote != 0 {
			r.flags |= someDirect
		}
	}
	return r
}

func (h *Handle) alloc(ctx context.Context, size int64, pinned bool) (block, error) {
	b, err := h.home.alloc(ctx, size, pinned)
	if err == nil {
		h.blocks = append(h.blocks, b)
	}
	return b, err
}

func (h *Handle) upload(ctx context.Context, content []byte) (address uint64, err error) {
	if len(content) == 0 {
		return 0, nil
	}
	b, err := h.alloc(ctx, int64(len(content)), false)
	if err != nil {
		return 0, err
	}
	return b.address, h.home.write(b, 0, content)
}

func (h *Handle) makeRings(ctx context.Context) (address uint64, err error) {
	each := queueBytes(h.spec.RingCommands)
	queues, err := h.alloc(ctx, each*int64(h.spec.Channels), true)
	if err != nil {
		return 0, err
	}
	heads := make([]ringHead, h.spec.Channels)
	for i := range heads {
		at := int64(i) * each
		heads[i].progress = queues.address + uint64(at)
		h.channels = append(h.channels, newChannel(queueAt(unsafe.Pointer(&queues.bytes[at]), h.spec.RingCommands)))
	}
	return h.upload(ctx, bytesOf(heads))
}

// Mistake returns the error of a kernel's call that has failed the request, or nil.
func (h *Handle) Mistake() error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.readMistake().Err()
}

func (h *Handle) readMistake() Status {
	if h.mirror != nil {
		h.mistake = Status(h.mirror.mistake.Load())
	}
	return h.mistake
}

// Close tells kernels why the request is over, waits until none of them is inside a call, and frees the handle.
// It is called once, after Serve's context has ended. If it fails, the device has.
func (h *Handle) Close(why Status) error {
	h.mu.Lock()
	if mistake := h.readMistake(); mistake.mistake() {
		why = mistake
	}
	h.mu.Unlock()
	state, gate := openState(h.Value)|uint32(why), h.home.offset(h.Value)
	h.mirror.state.Store(state)
	err := h.home.setState(h.home.slots, gate, state)
	if err == nil {
		waitUntil(nil, func() bool {
			var calls uint32
			calls, err = h.home.inside(h.home.slots, gate)
			return calls == 0 || err != nil
		})
	}
	h.workers.Wait()
	<-h.flushes.End()
	h.allowUnmapping()
	if err == nil {
		h.free()
	}
	return err
}

func (h *Handle) free() {
	h.mu.Lock()
	h.readMistake()
	h.mirror = nil
	h.mu.Unlock()
	hostChannels.Delete(h.Value)
	for _, b := range h.blocks {
		b.free()
	}
	h.home.vacant <- h.Value
}
