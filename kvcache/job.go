package kvcache

import (
	"context"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/client"
)

// A Job is a store or a load under way.
type Job struct {
	job     *client.Job
	collect sync.Once
	results []Result
	err     error
}

// A Result is what came of one of a job's chunks.
type Result struct {
	// Err is nil if the chunk was loaded, or is in the cache.
	Err error
	// Tier is where the chunk was loaded from, or where it is.
	Tier Tier
}

// Done closes when the job has ended, well or badly. Only then are its blocks the caller's again.
func (j *Job) Done() <-chan struct{} {
	if j.zero() {
		done := make(chan struct{})
		close(done)
		return done
	}
	return j.job.Done()
}

// Cancel asks the job to end soon, and returns at once. Wait for [Job.Done] before reusing the blocks.
func (j *Job) Cancel() {
	if !j.zero() {
		j.job.Cancel(context.Canceled)
	}
}

// Poll returns a result for each chunk, in order, if the job is done.
func (j *Job) Poll() (results []Result, done bool) {
	if j.zero() {
		return nil, true
	}
	select {
	case <-j.Done():
		j.collect.Do(j.collectResults)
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
		j.job.Cancel(context.Cause(ctx))
		<-j.Done()
	}
	j.collect.Do(j.collectResults)
	return j.results, j.err
}

func (j *Job) collectResults() {
	j.results = make([]Result, len(j.job.Results()))
	failed := 0
	for i, r := range j.job.Results() {
		j.results[i].Tier = Tier(r.Tier)
		if r.Err == nil {
			continue
		}
		j.results[i].Err = fmt.Errorf("key %s: %w", j.job.Items()[i].Part.Key, r.Err)
		if failed++; failed == 1 {
			j.err = j.results[i].Err
		}
	}
	if failed > 1 {
		j.err = fmt.Errorf("%d of %d chunks failed; the first: %w", failed, len(j.results), j.err)
	}
}
