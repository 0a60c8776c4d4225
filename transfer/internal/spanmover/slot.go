package spanmover

import (
	"context"

	"github.com/telpher-io/telpher/device"
)

// A slot runs one batch at a time.
type slot struct {
	batch
	direction Direction
	dma       *device.Queue

	last *device.Event // done once the whole batch is
	err  error
}

// issue queues the batch. The copies have a queue to themselves, so that the
// link stays busy while a kernel waits for room on the GPU.
func (s *slot) issue() {
	switch {
	case s.bytes == 0:
	case s.packer == nil || s.packer.empty():
		s.run(s.dma, s.copy)
	case s.direction == ToHost:
		s.run(s.packer.queue, s.packer.launch)
		s.run(s.dma, s.copy)
	default:
		s.run(s.dma, s.copy)
		s.run(s.packer.queue, s.packer.launch)
	}
}

func (s *slot) copy() error {
	if s.direction == ToHost {
		return s.dma.CopyBatch(s.host, s.near)
	}
	return s.dma.CopyBatch(s.near, s.host)
}

// run queues work after the batch's previous stage, unless something failed.
func (s *slot) run(q *device.Queue, work func() error) {
	if s.err == nil && s.last != nil {
		s.err = q.WaitFor(s.last)
	}
	if s.err == nil {
		s.err = work()
	}
	if s.err == nil {
		_ = s.last.Close()
		s.last, s.err = q.Record()
	}
}

// wait returns once nothing of the batch can run any more.
func (s *slot) wait() error {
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
	err, _ := s.err, s.last.Close()
	s.last, s.err = nil, nil
	return err
}
