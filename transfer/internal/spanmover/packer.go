package spanmover

import (
	_ "embed" // for the kernels
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen kernels.cu
//go:embed kernels.ptx
var kernelsPTX string

const (
	tileBytes       = 8 << 10 // the most that one warp copies
	warpThreads     = 32
	tilesInBlock    = 8
	tileRecordBytes = int64(unsafe.Sizeof(tile{}))
	// dmaAlignment is the modulus to which scratch follows host addresses, so
	// that an odd extent does not make every burst of its DMA straddle lines.
	dmaAlignment = 128
)

// A tile is struct Tile of kernels.cu: part of a span, and its place in scratch.
type tile struct {
	address      uint64
	offset, size uint32
}

// A packer gathers a batch's short spans into scratch, or scatters them from it.
type packer struct {
	queue   *device.Queue
	kernel  *device.Kernel
	scratch device.Memory
	// The kernel reads the table where the host writes it. An upload would wait
	// behind the other direction's DMA, and the two would take turns.
	table       device.Memory
	tiles       []tile // lies in table
	usedBytes   int64  // of scratch
	directBytes int64
}

// loadKernels returns the kernel of each direction, or none if the driver does not run them.
func loadKernels(dev *device.Device) (kernels [2]*device.Kernel, err error) {
	if !(*gpu.Device)(dev).Can().PTXKernels {
		return kernels, nil
	}
	module, err := dev.LoadModule(device.Source{PTX: kernelsPTX})
	for direction, name := range [...]string{ToHost: "pack", ToDevice: "scatter"} {
		if err == nil {
			kernels[direction], err = module.Kernel(name)
		}
	}
	return kernels, err
}

func newPacker(queue *device.Queue, kernel *device.Kernel, tune tuning) (p *packer, err error) {
	p = &packer{queue: queue, kernel: kernel, directBytes: tune.directBytes}
	if p.scratch, err = queue.Device().Alloc(device.Local, tune.slotBytes); err != nil {
		return nil, err
	}
	if p.table, err = queue.Device().Alloc(device.Pinned, int64(tune.slotPieces)*tileRecordBytes); err != nil {
		return nil, err
	}
	p.tiles = unsafe.Slice((*tile)(unsafe.Pointer(&p.table.Bytes()[0])), tune.slotPieces)[:0]
	return p, nil
}

func (p *packer) reset()      { p.tiles, p.usedBytes = p.tiles[:0], 0 }
func (p *packer) empty() bool { return len(p.tiles) == 0 }

func (p *packer) full() bool {
	return len(p.tiles) == cap(p.tiles) || p.usedBytes+dmaAlignment > p.scratch.Size()
}

// take adds tiles for up to limit bytes of short spans, and returns
// their run of scratch.
func (p *packer) take(spans *cursor, hostAddress uintptr, limit int64) (device.Memory, error) {
	if _, err := p.table.Slice(0, 0); err != nil {
		return device.Memory{}, err // the device was closed, and the table with it
	}
	start := p.usedBytes + int64((hostAddress-uintptr(p.usedBytes))%dmaAlignment)
	end := min(start+limit, p.scratch.Size())
	for p.usedBytes = start; p.usedBytes < end && len(p.tiles) < cap(p.tiles); {
		span, left := spans.piece()
		if span.Size() >= p.directBytes {
			break
		}
		size := min(left, end-p.usedBytes, tileBytes)
		p.tiles = append(p.tiles, tile{uint64(spans.address()), uint32(p.usedBytes), uint32(size)})
		p.usedBytes += size
		spans.offset += size
	}
	return p.scratch.Slice(start, p.usedBytes-start)
}

func (p *packer) launch() error {
	grid := device.Grid{Blocks: (len(p.tiles) + tilesInBlock - 1) / tilesInBlock, Threads: tilesInBlock * warpThreads}
	return p.queue.Launch(p.kernel, grid, p.table, uint32(len(p.tiles)), p.scratch)
}
