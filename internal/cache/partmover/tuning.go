package partmover

import (
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/gpu"
)

// tuning holds the sizes that drivers, benchmarks and tests vary.
type tuning struct {
	slabBytes   int64
	threads     int   // in a block
	directBytes int64 // a plain part's pages of this size and up are copied straight

	// Each direction has this many slots of scratch, of these sizes.
	slots                 int
	loadBytes, storeBytes int64
	// depth is how many ordinary batches each has in flight. With more than there are slots, the next
	// is waiting on the device when a slot comes free, however late the host hears of that.
	depth int

	// Another queue's copy waits for up to one piece of ours.
	pieceBytes int64

	// A batch ends when its scratch is full, or at the first of these.
	batchBytes                          int64 // of pages
	batchSlabs, batchPages, batchCopies int

	// A load by layer is queued beyond the depth, up to this many batches and copies.
	aheadBatches, aheadCopies int
	// After its first layer, a part goes by waves of layers with this much of pages for each copy.
	waveCopyBytes int64
	// A batch takes in further waves until it has this much.
	waveBytes int64
}

// Beside a model whose kernels fill the GPU, a kernel of ours starts only between two of those.
// A batch is therefore one launch, and what the link moves in the millisecond or so until the next gap.
// Its 512 full slabs are also as many as an H100 works on at once. A store's batch has half of that:
// encoding costs the model twice what decoding does, and stores still keep well ahead of a prefill.
var onGPU = tuning{
	slabBytes: slabs.CutBytes, threads: 256, directBytes: 1 << 20,
	slots: 2, loadBytes: 60 << 20, storeBytes: 33 << 20, depth: 3, pieceBytes: 16 << 20,
	batchBytes: 64 << 20, batchSlabs: 2048, batchPages: 1 << 16, batchCopies: 2048,
	aheadBatches: 48, aheadCopies: 8192, waveCopyBytes: 768 << 10, waveBytes: 8 << 20,
}

func tuningFor(dev *device.Device) tuning {
	tune, can := onGPU, (*gpu.Device)(dev).Can()
	if (*gpu.Device)(dev).CopiesSingly() {
		// A queue is full at about 1,024 operations, and then the driver holds up the process's other queues.
		tune.batchCopies, tune.aheadCopies = 256, 512
	}
	if can.PTXKernels {
		return tune
	}
	// The CPU gains nothing by packing plain pages, by long batches or by taking turns.
	tune.directBytes, tune.loadBytes, tune.storeBytes, tune.pieceBytes = 0, 8<<20, 8<<20, 2*tune.batchBytes
	tune.batchCopies, tune.aheadCopies = 1<<16, 1<<18
	if !can.GoKernels {
		tune.batchBytes = 12 << 20 // the size of the staging
	}
	return tune
}
