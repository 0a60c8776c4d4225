package partmover

import (
	"github.com/telpher-io/telpher/internal/cache/slabs"
)

// lineBytes is the modulus to which scratch follows the stored bytes, so that no burst of a DMA straddles two lines.
const lineBytes = 128

// A batch is the plan for one launch of each kernel and one list of copies, for any number of moves.
type batch struct {
	*tuning
	arguments kernelArguments
	// These are the arguments of the same names.
	tasks   []task
	pages   []uint64
	results []uint32
	// staging stands in for the pages where kernels cannot reach them, and is otherwise empty.
	staging extents

	shares           []share
	crossing, staged copies
	// coded says that some task needs the codec.
	coded                 bool
	usedBytes, plainBytes int64 // of scratch, and of pages

	flight *flight
}

// A share is what one batch moves of a move. It has the tasks from firstTask to endTask.
type share struct {
	*move
	firstTask, endTask int
	plainBytes         int64
	coded              bool
	last               bool  // the move ends with this batch
	err                error // why it fails
}

func (b *batch) reset() {
	b.crossing.reset()
	b.staged.reset()
	b.tasks, b.pages = b.tasks[:0], b.pages[:0]
	b.coded, b.usedBytes, b.plainBytes, b.flight = false, 0, 0, nil
}

func (b *batch) roomBytes() int64 { return b.arguments.scratch.Size() - b.usedBytes }

// full reports whether another slab might not fit.
func (b *batch) full() bool {
	return b.roomBytes() < b.slabBytes+lineBytes || b.plainBytes >= b.batchBytes ||
		max(len(b.tasks), len(b.shares)) >= b.batchSlabs || len(b.pages)+slabs.CutPages > b.batchPages ||
		len(b.crossing.host) >= b.batchCopies
}

// align moves on in scratch to a place that suits bytes which are stored at this offset in their part.
func (b *batch) align(storedOffset int64) {
	b.usedBytes += (storedOffset - b.usedBytes) & (lineBytes - 1)
}

// addTask adds a task for the next size bytes of scratch.
func (b *batch) addTask(m *move, t *Tensor, s slabs.Slab, size int64) (*task, error) {
	first, bits := len(b.pages), uint64(s.PageBytes)
	for i := range s.Pages {
		var address uint64
		if offset, wanted := m.pageOffset(t, s, i); wanted && len(b.staging.pieces) == 0 {
			address = uint64(t.Memory.Address()) + uint64(offset)
		} else if wanted {
			at := b.plainBytes + int64(i)*s.PageBytes
			if err := b.staged.addRange(&b.staging, at, t.Memory, offset, s.PageBytes); err != nil {
				return nil, err
			}
			address = uint64(b.staging.pieces[0].Address()) + uint64(at)
		}
		b.pages, bits = append(b.pages, address), bits|address
	}
	b.tasks = append(b.tasks, task{
		firstPage: b.pages[first], pagesAt: uint32(first), pageBytes: uint32(s.PageBytes), rowBytes: uint32(s.PageBytes),
		size: uint32(s.Bytes()), storedSize: uint32(s.Bytes()), offset: uint32(b.usedBytes),
		aligned: bits%16 == 0 && s.Bytes()*s.PageBytes < 1<<35,
	})
	b.usedBytes += size
	return &b.tasks[len(b.tasks)-1], nil
}

// addCrossing adds a task whose stored bytes are known to lie at an offset in the part, and their copies.
func (b *batch) addCrossing(m *move, t *Tensor, s slabs.Slab, offset, size int64) (*task, error) {
	b.align(offset)
	if err := b.crossing.addRange(&m.host, offset, b.arguments.scratch, b.usedBytes, size); err != nil {
		return nil, err
	}
	return b.addTask(m, t, s, size)
}

// addPlain adds a slab of a plain part.
func (b *batch) addPlain(m *move, t *Tensor, s slabs.Slab) error {
	if t.PageBytes < b.directBytes {
		_, err := b.addCrossing(m, t, s, s.Offset, s.Bytes())
		return err
	}
	for i := range s.Pages {
		if offset, wanted := m.pageOffset(t, s, i); wanted {
			if err := b.crossing.addRange(&m.host, s.Offset+int64(i)*s.PageBytes, t.Memory, offset, s.PageBytes); err != nil {
				return err
			}
		}
	}
	return nil
}
