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
	// run is the latest of the crossing's copies, which may yet grow. It is empty between shares.
	run run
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

// A run is size bytes at an offset in a part, and at a place in scratch. With room bytes it would fill its extent.
type run struct{ offset, at, size, room int64 }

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
func (b *batch) addTask(m *move, t *strip, s slabs.Slab, size int64) (*task, error) {
	first, base, gap := len(b.pages), uint64(t.Memory.Address()), t.rowGap
	if len(b.staging.pieces) > 0 {
		if err := b.staged.addRows(&b.staging, b.plainBytes, m, t, s); err != nil {
			return nil, err
		}
		base, gap = uint64(b.staging.pieces[0].Address())+uint64(b.plainBytes), 0
	}
	var bits uint64
	for row, offset := range m.pages(t, s) {
		address := base + uint64(offset)
		if offset < 0 {
			address = 0
		} else if len(b.staging.pieces) > 0 {
			address = base + uint64(row)*uint64(s.PageBytes)
		}
		b.pages, bits = append(b.pages, address), bits|address
	}
	pageBytes, rowBytes := int64(t.pageRows)*s.PageBytes, s.PageBytes
	// Kernels move whole rows, and long ones faster. pageRows is a power of two.
	if t.pageRows == 1 || gap == 0 && s.Pages&(t.pageRows-1) == 0 {
		rowBytes, gap = pageBytes, 0
	}
	b.tasks = append(b.tasks, task{
		firstPage: b.pages[first], pagesAt: uint32(first), pageBytes: uint32(pageBytes), rowBytes: uint32(rowBytes), rowGap: uint32(gap),
		size: uint32(s.Bytes()), storedSize: uint32(s.Bytes()), offset: uint32(b.usedBytes),
		aligned: (bits|uint64(rowBytes|gap))%16 == 0 && s.Bytes()*pageBytes < 1<<35,
	})
	b.usedBytes += size
	return &b.tasks[len(b.tasks)-1], nil
}

// addRows adds a copy for each dense run of a slab's wanted rows. The slab's plain bytes lie at an offset in host.
func (c *copies) addRows(host *extents, hostOffset int64, m *move, t *strip, s slabs.Slab) error {
	for first, offset := range m.pages(t, s) {
		rows, dense := min(t.pageRows, s.Pages-first), 1
		if t.rowGap == 0 {
			dense = rows
		}
		for row := 0; row < rows && offset >= 0; row += dense {
			err := c.addRange(host, hostOffset+int64(first+row)*s.PageBytes, t.Memory, offset+int64(row)*(t.PageBytes+t.rowGap), int64(dense)*s.PageBytes)
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// addCrossing adds a task whose stored bytes are known to lie at an offset in the part, and their copies.
func (b *batch) addCrossing(m *move, t *strip, s slabs.Slab, offset, size int64) (*task, error) {
	if r := &b.run; offset != r.offset+r.size || r.size+size > r.room {
		if err := b.endRun(m); err != nil {
			return nil, err
		}
		b.align(offset)
		b.run = run{offset: offset, at: b.usedBytes, room: m.host.restOfPiece(offset)}
	}
	added, err := b.addTask(m, t, s, size)
	if err == nil {
		b.run.size += size
	}
	return added, err
}

func (b *batch) endRun(m *move) error {
	r := b.run
	b.run = run{}
	return b.crossing.addRange(&m.host, r.offset, b.arguments.scratch, r.at, r.size)
}

// addPlain adds a slab of a plain part.
func (b *batch) addPlain(m *move, t *strip, s slabs.Slab) error {
	if t.rowGap == 0 && int64(t.pageRows)*t.PageBytes >= b.directBytes {
		return b.crossing.addRows(&m.host, s.Offset, m, t, s)
	}
	_, err := b.addCrossing(m, t, s, s.Offset, s.Bytes())
	return err
}
