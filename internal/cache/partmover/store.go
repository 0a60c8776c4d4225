package partmover

import (
	"cmp"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/slabs"
)

// A storer has one launch encode slabs from their pages into scratch, end to end. Once it has
// their sizes it queues the copies, while those of the batch before still keep the link busy.
type storer struct {
	*lane
	sizes    device.Memory
	launches uint64
}

func newStorer(r *resources) *storer {
	scratch := r.scratch(append(slices.Repeat([]int64{r.storeBytes}, r.slots), bytesOf[uint64](r.batchSlabs))...)
	s := &storer{lane: newLane(r, r.depth, scratch[:r.slots]), sizes: scratch[r.slots]}
	if r.err == nil {
		r.err = s.kernelQueue.Fill(s.sizes, []byte{0})
	}
	return s
}

func (s *storer) prepare(m *move) error {
	g := m.Group
	blocks, err := m.chooseCut()
	if err != nil {
		return err
	}
	if len(m.Blocks) != blocks || g.partial {
		return proto.Invalidf("a store of %d of a part's %d blocks, or of only some of its heads", len(m.Blocks), blocks)
	}
	if err := m.check(blocks, s.tables, m.cut.PlainBytes); err != nil {
		return err
	}
	if g.storeAs.Type != codec.Bytes && m.cut.Codable() {
		m.table = m.cut.NewTable(g.storeAs.Type)
	}
	m.begin(g.atOnce)
	return nil
}

// A part's first batch decides whether it is coded, so that has to be a fair sample.
func (s *storer) joins(b *batch, _ int, _ bool, next *move) bool {
	return next.table == nil || b.roomBytes() >= min(s.storeBytes/4, next.cut.PaddedBytes+s.slabBytes+2*lineBytes)
}

func (s *storer) addCoded(b *batch, sh *share, t *strip, slab slabs.Slab) error {
	if sh.plainBytes == 0 {
		b.align(sh.table.End)
	}
	added, err := b.addTask(sh.move, t, slab, slabs.Padded(slab.Bytes()))
	if err == nil {
		added.elements, added.runFirst, added.runOffset = sh.table.Type, uint32(sh.firstTask), b.tasks[sh.firstTask].offset
		added.rowElements = uint16(sh.Group.storeAs.RowElements)
		added.offset = added.runOffset + uint32(sh.plainBytes)
	}
	return err
}

func (s *storer) issue(b *batch, after *flight) {
	f := b.flight
	s.launches++
	b.arguments.sizes, b.arguments.launch = s.sizes, s.launches
	if len(b.tasks) > 0 {
		f.err = after.holdBack(s.kernelQueue)
		f.run(&f.kernels, s.kernelQueue, func() error { return s.gather(b) })
	}
	if b.coded {
		f.err = f.wait()
		if s.groundIfFailed(f); planRuns(b) {
			f.run(&f.repack, s.kernelQueue, func() error { return s.launch(packKernel, b) })
		}
	}
	s.bus.carry(f, b.crossing.host, b.crossing.near)
	s.groundIfFailed(f)
}

func (s *storer) gather(b *batch) error {
	if s.staged() {
		if err := s.kernelQueue.CopyBatch(b.staged.host, b.staged.near); err != nil {
			return err
		}
	}
	if b.coded {
		return s.launch(encodeKernel, b)
	}
	return s.launch(packKernel, b)
}

// planRuns adds the copies of the runs that have been encoded. It reports whether
// any have to be packed again, and leaves only their tasks with something to do.
func planRuns(b *batch) (repack bool) {
	for i := range b.shares {
		sh, again := &b.shares[i], false
		run := b.tasks[sh.firstTask:sh.endTask]
		if sh.err = cmp.Or(sh.err, b.flight.err); sh.coded && sh.err == nil {
			again, sh.err = planRun(b, sh, run, b.results[sh.firstTask:sh.endTask])
		}
		if sh.failure, repack = sh.err, repack || again; !again {
			for i := range run {
				run[i].size = 0
			}
		}
	}
	return repack
}

// planRun keeps a part coded if its first run saves enough for it to be shorter than plain even if no later slab shrinks.
// Otherwise that run is plain already if nothing in it has shrunk or been padded, as with random bytes.
func planRun(b *batch, sh *share, run []task, sizes []uint32) (repack bool, err error) {
	table, cut := sh.table, sh.cut
	first, offset, unshrunk := len(table.Entries) == 0, table.End, int64(0)
	for i, stored := range sizes {
		repack = repack || stored != run[i].size || table.End-offset != int64(run[i].offset-run[i].runOffset)
		table.Add(run[i].size, stored)
		unshrunk += slabs.Padded(int64(run[i].size))
	}
	size := table.End - offset
	if first && table.End+cut.PaddedBytes-unshrunk >= cut.PlainBytes {
		sh.table, offset, size = nil, 0, sh.plainBytes
	}
	return repack && sh.table == nil, b.crossing.addRange(&sh.host, offset, b.arguments.scratch, int64(run[0].runOffset), size)
}

func (s *storer) conclude(_ *batch, sh *share) error {
	switch {
	case !sh.last:
	case sh.table == nil:
		sh.result.Form = proto.Form{Bytes: sh.cut.PlainBytes}
	default:
		sh.host.writeStart(sh.table.Bytes())
		sh.result.Form = proto.Form{Codec: uint8(sh.table.Type), Bytes: sh.table.End}
	}
	return nil
}
