package client

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/gpu/mover"
)

// MaxJobs bounds a client's unfinished jobs.
const MaxJobs = 1 << 16

// A Spec describes a job. It has been checked, and is the job's from now on.
type Spec struct {
	Store, Wait bool
	// After, if not nil, has to be done before the job touches a block.
	After *device.Event
	Label string
	// User says whose job it is, for Port.Detach.
	User  any
	Items []Item
}

// A Group is the memory of one layout group, and the shape of its parts.
type Group struct {
	Tensors     []mover.Tensor
	ChunkBlocks int
	PartBytes   int64
}

// An Item is one part to move: all its blocks, or for a load those from First on.
type Item struct {
	Part   proto.Part
	Parent proto.Key
	Group  *Group
	First  int
	Blocks []int
}

// A Result is what came of an Item.
type Result struct {
	Err  error
	Tier proto.Tier
}

// A Job is a Spec under way.
type Job struct {
	spec    Spec
	number  uint64
	cancel  context.CancelCauseFunc
	done    chan struct{}
	results []Result
}

// Start starts a job, which ends early if ctx does.
func (p *Port) Start(ctx context.Context, spec Spec) (*Job, error) {
	c := p.client
	job := &Job{spec: spec, number: c.numbers.Add(1), done: make(chan struct{}), results: make([]Result, len(spec.Items))}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return nil, proto.ErrClosed
	}
	if len(c.jobs) >= MaxJobs {
		return nil, fmt.Errorf("%w: %d jobs are unfinished", proto.ErrLimit, len(c.jobs))
	}
	ctx, job.cancel = context.WithCancelCause(ctx)
	c.jobs[job] = struct{}{}
	go func() {
		p.run(ctx, job)
		job.cancel(nil)
		c.mu.Lock()
		delete(c.jobs, job)
		c.mu.Unlock()
		close(job.done)
	}()
	return job, nil
}

// Done closes when the results are in, and nothing can touch the job's blocks any more.
func (j *Job) Done() <-chan struct{} { return j.done }

// Cancel asks the job to end soon. The items that it gives up fail with cause.
func (j *Job) Cancel(cause error) { j.cancel(cause) }

// Items returns what the job was asked to move.
func (j *Job) Items() []Item { return j.spec.Items }

// Results has one result for each item, once Done has closed.
func (j *Job) Results() []Result { return j.results }
