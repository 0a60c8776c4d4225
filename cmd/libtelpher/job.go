package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
)

// A job is a store or a load, or has no chunks: a transfer or a task.
type job struct {
	done   <-chan struct{}
	cancel func()
	// outcome is called only once done has closed.
	outcome func(context.Context) ([]kvcache.Result, error)
	// request is set for a transfer.
	request *transfer.Request
	// chunks and device are set for a store or a load.
	chunks *kvcache.Job
	device *device.Device
	// report is nil for a job that has none.
	report *report
}

func (*job) kind() string { return "job" }

func (j *job) free() {
	if j.report != nil {
		j.report.free()
	}
}

// startTask runs work as a job, with a timeout unless that is zero.
func startTask(timeout int64, work func(context.Context) error) *job {
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	var err error
	go func() {
		defer close(done)
		defer cancel()
		if timeout > 0 {
			var stop context.CancelFunc
			ctx, stop = context.WithTimeout(ctx, time.Duration(timeout))
			defer stop()
		}
		err = contain(func() error { return work(ctx) })
	}()
	return &job{done: done, cancel: cancel, outcome: func(context.Context) ([]kvcache.Result, error) { return nil, err }}
}

// finished returns the job of a handle once it is done, or errPending after the timeout.
func finished(handle C.telpher_handle, timeout C.int64_t) (*job, error) {
	j, err := find[*job](handle, "job")
	if err != nil {
		return nil, err
	}
	if timeout != 0 && j.request != nil {
		timeout = j.spin(timeout)
	}
	if timeout != 0 && !j.ended() {
		ctx, cancel := within(timeout)
		defer cancel()
		select {
		case <-j.done:
		case <-ctx.Done():
		}
	}
	if !j.ended() {
		return nil, errPending
	}
	return j, nil
}

// spinTime is how long a wait for a transfer polls, since waking a thread takes about as long as a small one does.
const spinTime = 100 * time.Microsecond

// spin returns what is left of the timeout. Unlike Request.Wait it never yields to a goroutine, which would put the caller's thread to sleep.
func (j *job) spin(timeout C.int64_t) C.int64_t {
	if timeout > 0 && time.Duration(timeout) <= spinTime || !polling.Begin() {
		return timeout
	}
	defer polling.End()
	began := time.Now()
	polling.For(spinTime, func(time.Duration) bool { return j.ended() })
	if timeout < 0 {
		return timeout
	}
	return max(timeout-C.int64_t(time.Since(began)), 0)
}

func (j *job) ended() bool {
	select {
	case <-j.done:
		return true
	default:
		return false
	}
}

func resultsOf(handle C.telpher_handle) ([]kvcache.Result, error) {
	j, err := finished(handle, 0)
	if err != nil {
		return nil, err
	}
	results, _ := j.outcome(context.Background())
	return results, nil
}

//export telpherJobWait
func telpherJobWait(handle C.telpher_handle, timeout C.int64_t) C.telpher_status {
	return serve(func() error {
		j, err := finished(handle, timeout)
		if err == nil {
			_, err = j.outcome(context.Background())
		}
		return err
	})
}

//export telpherJobWaitLayer
func telpherJobWaitLayer(handle C.telpher_handle, layer C.int32_t, stream C.uintptr_t, timeout C.int64_t) C.telpher_status {
	return serve(func() error {
		j, err := find[*job](handle, "job")
		if err != nil {
			return err
		} else if j.chunks == nil {
			return invalidf("job %d is no load, and has no layers", handle)
		}
		ctx, cancel := within(timeout)
		defer cancel()
		if err = j.waitLayer(ctx, int(layer), uintptr(stream)); errors.Is(err, context.DeadlineExceeded) {
			return errPending
		}
		return err
	})
}

func (j *job) waitLayer(ctx context.Context, layer int, stream uintptr) error {
	queue, err := j.device.WrapQueue(stream)
	if err != nil {
		return err
	}
	err = j.chunks.WaitLayer(ctx, queue, layer)
	if err == nil && !isGPU(j.device) {
		// The caller reads host tensors by itself, and not through a queue.
		err = queue.Sync(context.Background())
	}
	return cmp.Or(err, queue.Close())
}

//export telpherJobCancel
func telpherJobCancel(handle C.telpher_handle) C.telpher_status {
	return serve(func() error {
		j, err := find[*job](handle, "job")
		if err == nil {
			j.cancel()
		}
		return err
	})
}

//export telpherJobValue
func telpherJobValue(handle C.telpher_handle, value *C.uint64_t) C.telpher_status {
	return serve(func() error {
		j, err := finished(handle, 0)
		switch {
		case err != nil:
			return err
		case value == nil:
			return invalidf("value is NULL")
		case j.request == nil:
			return invalidf("job %d is no transfer, and has no value", handle)
		}
		*value = C.uint64_t(j.request.Value())
		return j.request.Wait(context.Background())
	})
}

//export telpherJobResults
func telpherJobResults(handle C.telpher_handle, firstStatus *C.telpher_status, firstTier *C.uint8_t, count C.size_t) C.telpher_status {
	return serve(func() error {
		statuses, statusesErr := array("statuses", firstStatus, count)
		tiers, tiersErr := array("tiers", firstTier, count)
		results, jobErr := resultsOf(handle)
		if err := cmp.Or(statusesErr, tiersErr, jobErr); err != nil {
			return err
		}
		if len(results) != len(statuses) {
			return invalidf("room for %d results, where the job has %d", count, len(results))
		}
		for i, r := range results {
			statuses[i], tiers[i] = statusOf(r.Err), C.uint8_t(r.Tier)
		}
		return nil
	})
}

//export telpherJobChunk
func telpherJobChunk(handle C.telpher_handle, index C.size_t) C.telpher_status {
	return serve(func() error {
		results, err := resultsOf(handle)
		if err != nil {
			return err
		}
		if index >= C.size_t(len(results)) {
			return invalidf("chunk %d, where the job has %d", index, len(results))
		}
		return results[index].Err
	})
}
