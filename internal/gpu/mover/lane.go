package mover

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
)

// A lane moves in one direction. One goroutine fills free slots with whatever
// waits and queues their work; another finishes them in the same order.
type lane struct {
	device   *device.Device
	dma      *device.Queue
	kernels  *device.Queue // nil where the driver has none
	waiting  *backlog
	free     chan *slot
	inFlight chan *slot
	running  sync.WaitGroup
}

func newLane(r *resources, direction Direction, opts Options, tune tuning) *lane {
	l := &lane{
		device: r.device, dma: r.queue(), waiting: newBacklog(tune.maxQueued),
		free: make(chan *slot, tune.slots), inFlight: make(chan *slot, tune.slots),
	}
	if r.packs() {
		l.kernels = r.queue()
	}
	for range tune.slots {
		s := &slot{batch: batch{tuning: tune}, direction: direction, timing: opts.Timing, dma: l.dma}
		if l.kernels != nil {
			s.packer = newPacker(r, l.kernels, direction, tune)
		}
		l.free <- s
	}
	return l
}

func (l *lane) start() {
	l.running.Go(l.issueBatches)
	l.running.Go(l.finishBatches)
}

func (l *lane) issueBatches() {
	defer close(l.inFlight)
	var j *job
	for {
		s := <-l.free
		if j == nil {
			if j = l.waiting.pop(true); j == nil {
				return
			}
		}
		for j != nil && l.add(&s.batch, j) {
			j = l.waiting.pop(false)
		}
		s.issue()
		l.inFlight <- s
	}
}

// add puts as much of the job into the batch as fits, and reports whether the
// job ends there.
func (l *lane) add(b *batch, j *job) bool {
	if b.full() {
		return false
	}
	var err error
	if j.ctx.Err() != nil {
		err = context.Cause(j.ctx)
	}
	if !j.started {
		j.started, j.queued = true, time.Since(j.submitted)
		if err == nil {
			j.leftBytes, err = j.move.check(l.device)
		}
	}
	before := j.leftBytes
	if err == nil {
		err = b.take(j)
	}
	last := err != nil || j.leftBytes == 0
	b.shares = append(b.shares, share{job: j, bytes: before - j.leftBytes, last: last, err: err})
	return last
}

func (l *lane) finishBatches() {
	var shares []share
	for s := range l.inFlight {
		outcome, total := s.wait(), max(s.bytes, 1)
		// The slot goes back first, so that callbacks never keep the link idle.
		shares, s.shares = s.shares, shares[:0]
		s.reset()
		l.free <- s
		for _, sh := range shares {
			sh.settle(outcome, total)
		}
		clear(shares)
	}
}

// A share is the part of a job that one batch moves.
type share struct {
	job   *job
	bytes int64
	last  bool
	err   error // why the rest of the job is skipped
}

func (sh share) settle(batch Result, batchBytes int64) {
	result := &sh.job.result
	if sh.bytes > 0 {
		fraction := float64(sh.bytes) / float64(batchBytes)
		result.Err = cmp.Or(result.Err, batch.Err)
		result.Pack += time.Duration(fraction * float64(batch.Pack))
		result.DMA += time.Duration(fraction * float64(batch.DMA))
	}
	if sh.last {
		result.Err, result.Queued = cmp.Or(result.Err, sh.err), sh.job.queued
		sh.job.done(*result)
	}
}
