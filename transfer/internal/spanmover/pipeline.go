package spanmover

import (
	"cmp"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// MaxQueued is how many moves may wait in each direction.
const MaxQueued = 64

// A pipeline moves in one direction. One goroutine fills free slots with whatever
// waits and queues their work; another finishes them in the same order.
type pipeline struct {
	device   *device.Device
	dma      *device.Queue
	kernels  *device.Queue // nil where the driver has none
	waiting  chan *job
	free     chan *slot
	inFlight chan *slot
	running  sync.WaitGroup
}

func newPipeline(dev *device.Device, direction Direction, kernel *device.Kernel, tune tuning) (p *pipeline, err error) {
	p = &pipeline{
		device: dev, waiting: make(chan *job, MaxQueued),
		free: make(chan *slot, tune.slots), inFlight: make(chan *slot, tune.slots),
	}
	urgent := device.QueueOptions{HighPriority: true}
	if p.dma, err = dev.NewQueue(urgent); err == nil && kernel != nil {
		p.kernels, err = dev.NewQueue(urgent)
	}
	for len(p.free) < tune.slots && err == nil {
		s := &slot{batch: batch{tuning: tune}, direction: direction, dma: p.dma}
		if kernel != nil {
			s.packer, err = newPacker(p.kernels, kernel, tune)
		}
		p.free <- s
	}
	return p, err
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
			if j = <-p.waiting; j == nil {
				return
			}
		}
		for j != nil && p.add(&s.batch, j) {
			select {
			case j = <-p.waiting:
			default:
				j = nil
			}
		}
		s.issue()
		p.inFlight <- s
	}
}

// A share is the part of a job that one batch moves.
type share struct {
	job   *job
	moves bool // some bytes
	last  bool
	err   error // why the rest of the job is skipped
}

// add puts as much of the job into the batch as fits, and reports whether the
// job ends there.
func (p *pipeline) add(b *batch, j *job) bool {
	if b.full() {
		return false
	}
	var err error
	if !j.checked {
		j.checked, err = true, j.check(p.device)
	}
	before := j.leftBytes
	if err == nil {
		err = b.take(j)
	}
	last := err != nil || j.leftBytes == 0
	b.shares = append(b.shares, share{job: j, moves: j.leftBytes < before, last: last, err: err})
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
			if sh.moves {
				sh.job.err = cmp.Or(sh.job.err, err)
			}
			if sh.last {
				sh.job.done(cmp.Or(sh.job.err, sh.err))
			}
		}
		clear(shares)
	}
}
