package mover

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/device"
)

// A slot runs one batch at a time.
type slot struct {
	batch
	direction Direction
	timing    bool
	dma       *device.Queue

	pack, cross stage
	last        *device.Event // done once the whole batch is
	err         error
}

// A stage is the events around a batch's work on one queue. start is recorded
// only for timing.
type stage struct{ start, end *device.Event }

// issue queues the batch. The copies have a queue to themselves, so that the
// link stays busy while a kernel waits for room on the GPU.
func (s *slot) issue() {
	switch {
	case s.bytes == 0:
	case s.packer == nil || s.packer.empty():
		s.run(&s.cross, s.dma, s.copy)
	case s.direction == ToHost:
		s.run(&s.pack, s.packer.queue, s.packer.launch)
		s.run(&s.cross, s.dma, s.copy)
	default:
		s.run(&s.cross, s.dma, s.copy)
		s.run(&s.pack, s.packer.queue, s.packer.launch)
	}
}

func (s *slot) copy() error {
	if s.direction == ToHost {
		return s.dma.CopyBatch(s.host, s.near)
	}
	return s.dma.CopyBatch(s.near, s.host)
}

// run queues work after the batch's previous stage, unless something failed.
func (s *slot) run(st *stage, q *device.Queue, work func() error) {
	record := q.Record
	if s.err == nil && s.last != nil {
		s.err = q.WaitFor(s.last)
	}
	if s.err == nil && s.timing {
		record = q.RecordTimed
		st.start, s.err = record()
	}
	if s.err == nil {
		s.err = work()
	}
	if s.err == nil {
		st.end, s.err = record()
		s.last = st.end
	}
}

// wait returns once nothing of the batch can run any more.
func (s *slot) wait() Result {
	ctx := context.Background()
	if s.err == nil && s.last != nil {
		s.err = s.last.Wait(ctx)
	}
	if s.err != nil {
		// Part of the batch may be queued. Sync outlasts it even when it fails.
		_ = s.dma.Sync(ctx)
		if s.packer != nil {
			_ = s.packer.queue.Sync(ctx)
		}
	}
	result := Result{Err: s.err, Pack: s.pack.close(), DMA: s.cross.close()}
	s.last, s.err = nil, nil
	return result
}

// close releases the events and returns the time between them, if it is known.
func (st *stage) close() (elapsed time.Duration) {
	if st.start != nil {
		elapsed, _ = st.end.Since(st.start)
	}
	_, _ = st.start.Close(), st.end.Close()
	*st = stage{}
	return elapsed
}
