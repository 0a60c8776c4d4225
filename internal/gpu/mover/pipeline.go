package mover

import (
	"cmp"
	"context"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// A pipeline moves in one direction. One goroutine fills free slots with whatever
// waits and queues their work; another finishes them in the same order.
type pipeline struct {
	device   *device.Device
	dma      *device.Queue
	kernels  *device.Queue // nil where the driver has none
	waiting  *backlog
	free     chan *slot
	inFlight chan *slot
	running  sync.WaitGroup
}

func newPipeline(r *resources, direction Direction, tune tuning) *pipeline {
	p := &pipeline{
		device: r.device, dma: r.queue(), waiting: newBacklog(tune.maxQueued),
		free: make(chan *slot, tune.slots), inFlight: make(chan *slot, tune.slots),
	}
	if r.packs() {
		p.kernels = r.queue()
	}
	for range tune.slots {
		s := &slot{batch: batch{tuning: tune}, direction: direction, dma: p.dma}
		if p.kernels != nil {
			s.packer = newPacker(r, p.kernels, direction, tune)
		}
		p.free <- s
	}
	return p
}

func (p *pipeline) start() {
	p.running.Go(p.issueBatches)
	p.running.Go(p.finishBatches)
}

func (p *pipeline) issueBatches() {
	defer close(p.inFlight)
	var j *job
	for {
		s := <-p.free
		if j == nil {
			if j = p.waiting.pop(true); j == nil {
				return
			}
		}
		for j != nil && p.add(&s.batch, j) {
			j = p.waiting.pop(false)
		}
		s.issue()
		p.inFlight <- s
	}
}

// add puts as much of the job into the batch as fits, and reports whether the
// job ends there.
func (p *pipeline) add(b *batch, j *job) bool {
	if b.full() {
		return false
	}
	var err error
	if j.ctx.Err() != nil {
		err = context.Cause(j.ctx)
	}
	if !j.started {
		j.started = true
		if err == nil {
			j.leftBytes, err = j.move.check(p.device)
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

func (p *pipeline) finishBatches() {
	var shares []share
	for s := range p.inFlight {
		err := s.wait()
		// The slot goes back first, so that callbacks never keep the link idle.
		shares, s.shares = s.shares, shares[:0]
		s.reset()
		p.free <- s
		for _, sh := range shares {
			sh.settle(err)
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

func (sh share) settle(batchErr error) {
	result := &sh.job.result
	if sh.bytes > 0 {
		result.Err = cmp.Or(result.Err, batchErr)
	}
	if sh.last {
		result.Err = cmp.Or(result.Err, sh.err)
		sh.job.done(*result)
	}
}
