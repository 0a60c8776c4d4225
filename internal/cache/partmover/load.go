package partmover

import (
	"fmt"
	"io"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/slabs"
)

// A loader copies runs of slabs into scratch, and one launch decodes them straight into their pages.
type loader struct{ *lane }

func newLoader(r *resources) *loader {
	scratch := r.scratch(slices.Repeat([]int64{r.loadBytes}, r.slots)...)
	return &loader{newLane(r, max(r.aheadBatches, r.depth), scratch)}
}

func (l *loader) prepare(m *move) error {
	blocks, err := m.chooseCut()
	if err != nil {
		return err
	}
	if !m.Form.Holds(m.cut.PlainBytes) {
		return fmt.Errorf("%w: %d bytes of codec %d cannot stand for %d", slabs.ErrDamaged, m.Form.Bytes, m.Form.Codec, m.cut.PlainBytes)
	}
	if err := m.check(blocks, l.tables, m.Form.Bytes); err != nil {
		return err
	}
	if m.Form.Codec != 0 {
		if m.table, err = slabs.ReadTable(m.Form.Codec, io.NewSectionReader(&m.host, 0, m.Form.Bytes), m.Form.Bytes, m.cut.PlainBytes); err != nil {
			return err
		}
		if err := m.cut.Check(m.table); err != nil {
			return err
		}
	}
	if m.progress.byLayer {
		m.begin(m.Group.byLayer)
	} else {
		m.begin(m.Group.atOnce)
	}
	m.report(nil) // It has nothing in the layers before its group's first.
	return nil
}

// A batch ends with a layer, so that whoever waits for that waits for no more, unless it would be too small to be worth a launch.
func (l *loader) joins(b *batch, layer int, firstWave bool, next *move) bool {
	return next.layer() == layer || max(layer, next.layer()) != unlayered && !firstWave && b.plainBytes < l.waveBytes
}

func (l *loader) addCoded(b *batch, sh *share, t *strip, s slabs.Slab) error {
	entry := sh.table.Entries[s.Number]
	added, err := b.addCrossing(sh.move, t, s, entry.Offset, slabs.Padded(int64(entry.StoredBytes)))
	if err == nil {
		added.storedSize = entry.StoredBytes
	}
	return err
}

// Every flight ends on the kernels' queue, so waiting for one is waiting for all before it.
func (l *loader) issue(b *batch, after *flight) {
	f := b.flight
	b.arguments.sizes = b.arguments.scratch // No kernel of a load looks at it.
	f.err = after.holdBack(l.bus.next())
	l.bus.carry(f, b.crossing.near, b.crossing.host)
	f.run(&f.kernels, l.kernelQueue, func() error { return l.scatter(b) })
	l.groundIfFailed(f)
	for _, sh := range b.shares {
		sh.report(f)
	}
}

func (l *loader) scatter(b *batch) error {
	if len(b.tasks) == 0 {
		return nil
	}
	kernel := scatterKernel
	if b.coded {
		kernel = decodeKernel
	}
	if err := l.launch(kernel, b); err != nil || !l.staged() {
		return err
	}
	return l.kernelQueue.CopyBatch(b.staged.near, b.staged.host)
}

func (l *loader) conclude(b *batch, sh *share) error {
	if sh.coded && slices.Contains(b.results[sh.firstTask:sh.endTask], 0) {
		return fmt.Errorf("%w: one of its slabs is malformed", slabs.ErrDamaged)
	}
	return nil
}
