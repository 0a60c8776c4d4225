package device

import (
	"sync"
	"time"

	"github.com/telpher-io/telpher/device/internal/cuda"
)

type cudaEvent struct {
	queue    *cudaQueue
	number   uint64 // rises along the queue
	handle   cuda.Event
	finished chan struct{}

	mu      sync.Mutex // keeps the watcher off a destroyed handle
	done    bool
	failure error
}

func (e *cudaEvent) query() (bool, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.done {
		var done bool
		err := e.queue.device.do(func() (err error) { done, err = e.handle.Query(); return err })
		if done || err != nil {
			e.finish(err)
		}
	}
	return e.done, e.failure
}

func (e *cudaEvent) finish(failure error) {
	e.done, e.failure = true, failure
	close(e.finished)
}

func (e *cudaEvent) poll() bool {
	done, _ := e.query()
	return done
}

func (e *cudaEvent) watch() <-chan struct{} {
	e.queue.device.watcher.watch(e, e.queue, e.number)
	return e.finished
}

func (e *cudaEvent) since(start nativeEvent) (elapsed time.Duration, err error) {
	err = e.queue.device.do(func() (err error) {
		elapsed, err = e.handle.Since(start.(*cudaEvent).handle)
		return err
	})
	return elapsed, err
}

func (e *cudaEvent) close() error {
	e.mu.Lock()
	if !e.done {
		e.finish(closed("event"))
	}
	e.mu.Unlock()
	return e.queue.device.do(e.handle.Destroy)
}
