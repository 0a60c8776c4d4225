package ring

import (
	"context"
	"errors"
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/pool"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// MaxHandles bounds the open handles of one device.
const MaxHandles = 4096

// A home has the slots of one device. It lasts as long as the process: no one can tell whether a kernel
// still holds an old handle, and giving memory back to a GPU's driver waits for every running kernel.
type home struct {
	space
	slots, mirrors block
	// vacant has each free slot's last handle. The slot that has been free longest is taken first,
	// so a status stays readable, and a generation recurs only after 2^28 requests.
	vacant chan uint64
}

// A space is the memory of one device, as the host reaches it.
type space interface {
	// alloc returns zeroed memory. If it is pinned the host can touch it.
	alloc(ctx context.Context, size int64, pinned bool) (block, error)
	write(to block, offset int64, from []byte) error
	// setState and inside reach the halves of a gate while kernels use it.
	setState(slots block, gate int64, state uint32) error
	inside(slots block, gate int64) (uint32, error)
}

type block struct {
	address uint64
	bytes   []byte
	memory  device.Memory
	free    func()
}

var (
	hostHome = sync.OnceValue(func() *home {
		h, _ := newHome(hostSpace{}) // Go's allocator returns no error
		return h
	})
	gpuHomes = struct {
		sync.Mutex
		byName map[string]*home
	}{byName: map[string]*home{}}
)

func homeOf(info device.Info, can gpu.Capabilities) (*home, error) {
	if can.GoKernels {
		return hostHome(), nil
	}
	gpuHomes.Lock()
	defer gpuHomes.Unlock()
	if h := gpuHomes.byName[info.Name]; h != nil {
		return h, nil
	}
	dev, err := device.Open(info.Name)
	if err != nil {
		return nil, err
	}
	onGPU, err := newGPUSpace(dev)
	if err == nil {
		gpuHomes.byName[info.Name], err = newHome(onGPU)
	}
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	return gpuHomes.byName[info.Name], nil
}

func newHome(s space) (h *home, err error) {
	h = &home{space: s, vacant: make(chan uint64, MaxHandles)}
	if h.slots, err = s.alloc(context.Background(), MaxHandles*sizeOf[slot](), false); err != nil {
		return nil, err
	}
	if h.mirrors, err = s.alloc(context.Background(), MaxHandles*sizeOf[mirror](), true); err != nil {
		return nil, err
	}
	for i := range int64(MaxHandles) {
		address := h.slots.address + uint64(i*sizeOf[slot]())
		if address>>addressBits != 0 {
			return nil, fault.Errorf(fault.ErrLimit, "the device's address %#x has more than the %d bits of a handle", address, addressBits)
		}
		h.vacant <- address
	}
	return h, nil
}

// offset returns where a handle's slot is among the slots.
func (h *home) offset(handle uint64) int64 { return int64(handle&(1<<addressBits-1) - h.slots.address) }

func (h *home) mirror(handle uint64) (m *mirror, address uint64) {
	at := h.offset(handle) / sizeOf[slot]() * sizeOf[mirror]()
	return (*mirror)(unsafe.Pointer(&h.mirrors.bytes[at])), h.mirrors.address + uint64(at)
}

// hostSpace is Go's heap, where the race detector can follow the protocol.
type hostSpace struct{}

func (hostSpace) alloc(_ context.Context, size int64, _ bool) (block, error) {
	words := make([]uint64, size/wordBytes)
	return block{address: uint64(uintptr(unsafe.Pointer(&words[0]))), bytes: bytesOf(words), free: func() {}}, nil
}

func (hostSpace) write(to block, offset int64, from []byte) error {
	copy(to.bytes[offset:], from)
	return nil
}

func (hostSpace) setState(slots block, gate int64, state uint32) error {
	word := &(*slot)(unsafe.Pointer(&slots.bytes[gate])).gate
	for {
		if old := word.Load(); word.CompareAndSwap(old, uint64(state)<<32|uint64(uint32(old))) {
			return nil
		}
	}
}

func (hostSpace) inside(slots block, gate int64) (uint32, error) {
	return uint32((*slot)(unsafe.Pointer(&slots.bytes[gate])).gate.Load()), nil
}

// A gpuSpace launches no kernel, for which a full GPU would have no room. Its pools never shrink.
type gpuSpace struct {
	queue         *device.Queue
	local, pinned *pool.Pool
}

func newGPUSpace(dev *device.Device) (*gpuSpace, error) {
	g := &gpuSpace{}
	var errs [3]error
	g.queue, errs[0] = dev.NewQueue(device.QueueOptions{HighPriority: true})
	g.local, errs[1] = pool.New(pool.FromDevice(dev, device.Local), pool.Options{})
	g.pinned, errs[2] = pool.New(pool.FromDevice(dev, device.Pinned), pool.Options{})
	return g, errors.Join(errs[:]...)
}

func (g *gpuSpace) alloc(ctx context.Context, size int64, pinned bool) (block, error) {
	from := g.local
	if pinned {
		from = g.pinned
	}
	got, err := from.Alloc(ctx, size, nil)
	if err != nil {
		return block{}, err
	}
	m := got.Memory()
	b := block{address: uint64(m.Address()), bytes: m.Bytes(), memory: m, free: func() {
		_ = from.Free(got) // fails only the second time
	}}
	if clear(b.bytes); !pinned {
		if err = g.write(b, 0, make([]byte, size)); err != nil {
			b.free()
		}
	}
	return b, err
}

func (g *gpuSpace) write(to block, offset int64, from []byte) error {
	m, err := to.memory.Slice(offset, int64(len(from)))
	if err != nil {
		return err
	}
	return g.queue.Write(context.Background(), m, from)
}

func (g *gpuSpace) setState(slots block, gate int64, state uint32) error {
	return g.write(slots, gate+stateOffset, bytesOf([]uint32{state}))
}

func (g *gpuSpace) inside(slots block, gate int64) (uint32, error) {
	count := make([]uint32, 1)
	m, err := slots.memory.Slice(gate, stateOffset)
	if err == nil {
		err = g.queue.Read(context.Background(), bytesOf(count), m)
	}
	return count[0], err
}
