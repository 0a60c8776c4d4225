package kvcache

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// maxJobs bounds a cache's unfinished jobs.
const maxJobs = 1 << 16

// A Job is a store or a load under way.
type Job struct {
	worker  *Worker
	store   bool
	options JobOptions
	items   []jobItem
	// progress is nil for a store.
	progress *partmover.Progress

	number    uint64
	submitted time.Time
	// cancel ends the job soon. The items that it gives up fail with the cause.
	cancel context.CancelCauseFunc
	// done closes when the results are in, and nothing can touch the job's blocks any more.
	done    chan struct{}
	results []Result
	explain sync.Once
	err     error
}

// A jobItem is one chunk of one group to move: all the blocks that have its rows, or for a load those from first on.
type jobItem struct {
	key, parent        Key
	group, rows, first int
	blocks             []int
}

// A Result is what came of one of a job's chunks.
type Result struct {
	// Err is nil if the chunk was loaded, or is in the cache.
	// Otherwise it is a context's error if the job was cancelled or made no progress for [Options.Timeout], the system's
	// if a read failed, or one of this package's. After a failed load the next lookup misses, unless the cause was
	// a passing one: a cancel, a deadline, or a shortage of descriptors or memory.
	Err error
	// Tier is where the chunk was loaded from, or where it is.
	Tier Tier
}

// launch starts a job, which ends early if ctx does.
func (c *Cache) launch(ctx context.Context, job *Job) error {
	job.number, job.done, job.results = c.numbers.Add(1), make(chan struct{}), make([]Result, len(job.items))
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return proto.ErrClosed
	}
	if len(c.jobs) >= maxJobs {
		return fmt.Errorf("%w: %d jobs are unfinished", ErrLimit, len(c.jobs))
	}
	ctx, job.cancel = context.WithCancelCause(ctx)
	c.jobs[job] = struct{}{}
	go func() {
		job.worker.port.run(ctx, job)
		job.cancel(nil)
		c.mu.Lock()
		delete(c.jobs, job)
		c.mu.Unlock()
		close(job.done)
	}()
	return nil
}

func (c *Cache) runningJobs(wanted func(*Job) bool) []*Job {
	c.mu.Lock()
	defer c.mu.Unlock()
	var jobs []*Job
	for job := range c.jobs {
		if wanted(job) {
			jobs = append(jobs, job)
		}
	}
	return jobs
}

// Done closes when the job has ended, well or badly. Only then are its blocks the caller's again.
func (j *Job) Done() <-chan struct{} {
	if j.zero() {
		done := make(chan struct{})
		close(done)
		return done
	}
	return j.done
}

// Cancel asks the job to end soon, and returns at once. Wait for [Job.Done] before reusing the blocks.
func (j *Job) Cancel() {
	if !j.zero() {
		j.cancel(context.Canceled)
	}
}

// Poll returns a result for each chunk, in order, if the job is done.
func (j *Job) Poll() (results []Result, done bool) {
	if j.zero() {
		return nil, true
	}
	select {
	case <-j.Done():
		j.explain.Do(j.explainFailures)
		return j.results, true
	default:
		return nil, false
	}
}

// Wait waits for the job, and returns a result for each chunk, in order.
// The error is nil only if every chunk succeeded, and otherwise wraps the first failure.
//
// If ctx ends first, Wait cancels the job, and still returns only once it is done.
// To stop waiting and leave the job running, select on [Job.Done].
func (j *Job) Wait(ctx context.Context) ([]Result, error) {
	if j.zero() {
		return nil, errNoJob
	}
	select {
	case <-j.Done():
	case <-ctx.Done():
		j.cancel(context.Cause(ctx))
		<-j.Done()
	}
	j.explain.Do(j.explainFailures)
	return j.results, j.err
}

// explainFailures names the key in each error, and sums them up.
func (j *Job) explainFailures() {
	failed := 0
	for i := range j.results {
		r := &j.results[i]
		if r.Err == nil {
			continue
		}
		r.Err = fmt.Errorf("key %s: %w", j.items[i].key, r.Err)
		if failed++; failed == 1 {
			j.err = r.Err
		}
	}
	if failed > 1 {
		j.err = fmt.Errorf("%d of %d chunks failed; the first: %w", failed, len(j.results), j.err)
	}
}
