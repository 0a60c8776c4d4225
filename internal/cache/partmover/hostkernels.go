package partmover

import (
	"iter"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/gpu"
)

// hostKernels is kernels.cu for the CPU.
var hostKernels = map[string]device.HostKernel{
	scatterKernel: hostKernel((*hostBlock).scatter), decodeKernel: hostKernel((*hostBlock).decode),
	encodeKernel: hostKernel((*hostBlock).encode), packKernel: hostKernel((*hostBlock).pack),
}

// A hostBlock is what one block of a launch sees.
type hostBlock struct {
	task
	number  uint32
	launch  uint64
	pages   []uint64
	results []uint32
	scratch []byte
	sizes   []atomic.Uint64
	// These are kept between blocks.
	plainRoom, storedRoom []byte
}

var hostBlocks = sync.Pool{New: func() any { return new(hostBlock) }}

func hostKernel(run func(*hostBlock)) device.HostKernel {
	return func(block int, _ device.Grid, args []any) error {
		arg := func(i int) device.Memory { return args[i].(device.Memory) }
		b := hostBlocks.Get().(*hostBlock)
		defer hostBlocks.Put(b)
		b.task, b.number = viewAs[task](arg(0))[block], uint32(block)
		b.pages, b.results, b.scratch = viewAs[uint64](arg(1)), viewAs[uint32](arg(2)), arg(3).Bytes()
		b.sizes, b.launch = viewAs[atomic.Uint64](arg(4)), args[5].(uint64)
		run(b)
		return nil
	}
}

// runOnCPU is a launch for a driver that runs no kernel of ours.
func runOnCPU(kernel device.HostKernel, blocks int, args []any) {
	var next atomic.Int64
	var cores sync.WaitGroup
	for range min(blocks, runtime.GOMAXPROCS(0)) {
		cores.Go(func() {
			for block := int(next.Add(1)); block <= blocks; block = int(next.Add(1)) {
				_ = kernel(block-1, device.Grid{}, args) // Ours return none.
			}
		})
	}
	cores.Wait()
}

// rows yields the slab's wanted rows, each with its offset in the slab.
func (b *hostBlock) rows() iter.Seq2[uint32, []byte] {
	return func(yield func(uint32, []byte) bool) {
		for offset := uint32(0); offset < b.size; offset += b.rowBytes {
			page, row := b.pages[b.pagesAt+offset/b.pageBytes], offset%b.pageBytes/b.rowBytes
			if page != 0 && !yield(offset, gpu.BytesAt(uintptr(page)+uintptr(row*(b.rowBytes+b.rowGap)), int64(b.rowBytes))) {
				return
			}
		}
	}
}

// plain returns the slab's own memory if that is one wanted row, and otherwise room for a copy.
func (b *hostBlock) plain() (plain []byte, inPlace bool) {
	if b.rowBytes == b.size && b.firstPage != 0 {
		return gpu.BytesAt(uintptr(b.firstPage), int64(b.size)), true
	}
	b.plainRoom = slices.Grow(b.plainRoom[:0], int(b.size))
	return b.plainRoom[:b.size], false
}

func (b *hostBlock) packPages(to []byte) {
	for offset, row := range b.rows() {
		copy(to[offset:], row)
	}
}

func (b *hostBlock) scatterPages(from []byte) {
	for offset, row := range b.rows() {
		copy(row, from[offset:])
	}
}

func (b *hostBlock) scatter() { b.scatterPages(b.scratch[b.offset:]) }

func (b *hostBlock) decode() {
	if b.results[b.number] = 1; b.storedSize == b.size {
		b.scatter()
		return
	}
	plain, inPlace := b.plain()
	if codec.Decode(plain, b.scratch[b.offset:][:b.storedSize]) != nil {
		b.results[b.number] = 0
	} else if !inPlace {
		b.scatterPages(plain)
	}
}

func (b *hostBlock) pack() { b.packPages(b.scratch[b.offset:]) }

func (b *hostBlock) encode() {
	if b.elements == codec.Bytes {
		b.pack()
		return
	}
	stored, offset := b.encodeAndAnnounce(), int64(b.runOffset)
	for i := b.runFirst; i < b.number; i++ {
		offset += slabs.Padded(b.awaitSize(i))
	}
	room := b.scratch[offset:][:slabs.Padded(int64(len(stored)))]
	clear(room[copy(room, stored):])
	b.results[b.number] = uint32(len(stored))
}

// awaitSize waits for an earlier block, which has started. If that takes long, it probably lacks a core.
func (b *hostBlock) awaitSize(block uint32) int64 {
	for tries := 0; ; tries++ {
		if word := b.sizes[block].Load(); word>>sizeBits == b.launch {
			return int64(word % (1 << sizeBits))
		}
		if tries < 1000 {
			runtime.Gosched()
		} else {
			time.Sleep(50 * time.Microsecond)
		}
	}
}

func (b *hostBlock) encodeAndAnnounce() (stored []byte) {
	// Later blocks must not wait for ever if a page faults.
	defer func() { b.sizes[b.number].Store(b.launch<<sizeBits | uint64(len(stored))) }()
	plain, inPlace := b.plain()
	if !inPlace {
		b.packPages(plain)
	}
	b.storedRoom = slices.Grow(b.storedRoom[:0], len(plain))[:len(plain)]
	size, _ := codec.Encode(b.storedRoom, plain, codec.Shape{Type: b.elements, RowElements: int(b.rowElements)}) // It has the room.
	return b.storedRoom[:size]
}
