package partmover

import (
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
)

// The kernels. Each takes kernelArguments, and has a block for each task.
const (
	// scatterKernel copies raw slabs from scratch to their pages.
	scatterKernel = "scatter"
	// decodeKernel does that for any slabs. A result is 1 if the slab was sound, and otherwise 0.
	decodeKernel = "decode"
	// packKernel copies slabs from their pages to scratch.
	packKernel = "pack"
	// encodeKernel does that too, but encodes those that have a type of elements. It lays each
	// run of them end to end, each padded with zeros, and their results are their stored sizes.
	encodeKernel = "encode"
)

// A task is struct Task of pages.cuh: one slab, and where its bytes are.
type task struct {
	// The slab has pageBytes in each of its pages. Their addresses start at pagesAt in the table, and are 0 for
	// those to be left alone. The first is here too, which spares most blocks a second read across the bus.
	firstPage          uint64
	pagesAt, pageBytes uint32
	// Within a page it is rows of rowBytes, with rowGap between them. An opaque page is one row.
	rowBytes, rowGap uint32
	size             uint32

	// A load's slab has storedSize bytes. They lie at offset in scratch, as do those of a store that is not encoded.
	storedSize, offset uint32
	// A run is the tasks of one part that are to be encoded. This one's starts with task runFirst, at runOffset in scratch.
	runFirst, runOffset uint32
	rowElements         uint16
	elements            codec.Type

	// aligned says that every address, and every length within the pages, is a multiple of 16, and size times pageBytes is under 2^35.
	aligned bool
}

// kernelArguments is those of one launch.
type kernelArguments struct {
	// These are pinned, and kernels use them in place. An upload would wait behind the other direction's copies.
	tasks, pages, results device.Memory
	scratch               device.Memory
	// The encoder's blocks tell each other their stored sizes in the low sizeBits of a word each.
	// The launch's number is above that, so the words need no clearing, which would be a kernel of its own.
	sizes  device.Memory
	launch uint64
}

const sizeBits = 24

func (a *kernelArguments) list() []any {
	return []any{a.tasks, a.pages, a.results, a.scratch, a.sizes, a.launch}
}

func viewAs[T any](memory device.Memory) []T {
	bytes := memory.Bytes()
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(bytes))), len(bytes)/int(bytesOf[T](1)))
}

func bytesOf[T any](count int) int64 {
	var one T
	return int64(count) * int64(unsafe.Sizeof(one))
}
