package cuda

import (
	"cmp"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

// maxSpareEvents is about twice what a full stream holds.
const maxSpareEvents = 2048

// spareEvents keeps the handles of closed events that were not timed. Recording
// one again costs a fraction of what a new one does.
type spareEvents struct {
	mu      sync.Mutex
	handles []cu.Event
}

// take and destroy need a current context.
func (s *spareEvents) take(timed bool) (cu.Event, error) {
	s.mu.Lock()
	last := len(s.handles) - 1
	if timed || last < 0 {
		s.mu.Unlock()
		return cu.NewEvent(timed)
	}
	defer s.mu.Unlock()
	handle := s.handles[last]
	s.handles = s.handles[:last]
	return handle, nil
}

func (s *spareEvents) keep(handle cu.Event) (kept bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if kept = len(s.handles) < maxSpareEvents; kept {
		s.handles = append(s.handles, handle)
	}
	return kept
}

func (s *spareEvents) destroy() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, handle := range s.handles {
		err = cmp.Or(err, handle.Destroy())
	}
	s.handles = nil
	return err
}

type cudaEvent struct {
	queue  *cudaQueue
	number uint64 // rises along the queue
	handle cu.Event
	timed  bool

	mu       sync.Mutex // keeps the watcher off the handle of a closed event
	done     bool
	failure  error
	finished chan struct{} // made by the first watch
}

var errEventClosed = gpu.Closed("event")

func (e *cudaEvent) Query() (bool, error) {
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
	if e.finished != nil {
		close(e.finished)
	}
}

func (e *cudaEvent) poll() bool {
	done, _ := e.Query()
	return done
}

func (e *cudaEvent) Watch() <-chan struct{} {
	e.queue.device.watcher.watch(e, e.queue, e.number)
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.finished == nil {
		if e.finished = make(chan struct{}); e.done {
			close(e.finished)
		}
	}
	return e.finished
}

func (e *cudaEvent) Since(start gpu.NativeEvent) (elapsed time.Duration, err error) {
	err = e.queue.device.do(func() (err error) {
		elapsed, err = e.handle.Since(start.(*cudaEvent).handle)
		return err
	})
	return elapsed, err
}

func (e *cudaEvent) Close() error {
	e.mu.Lock()
	if !e.done {
		e.finish(errEventClosed)
	}
	e.mu.Unlock()
	if !e.timed && e.queue.device.spare.keep(e.handle) {
		return nil
	}
	return e.queue.device.do(e.handle.Destroy)
}
