package tcp

import (
	"errors"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/sys/polling"
)

// spinning counts the process's readers that spin.
var spinning atomic.Int32

const (
	spinnerAway = iota
	spinnerReady
	spinnerSummoned
)

// A spinner reads a socket, and polls it for a moment before it sleeps, since waking costs more than a round trip.
// Meanwhile it runs its stream's errand on demand, which saves waking a writer.
type spinner struct {
	*half
	errand func()
	state  atomic.Int32
	// yield says that the reader may have woken a goroutine, which would otherwise wait behind it.
	yield bool
	// These keep peek from allocating.
	look func(fd uintptr)
	seen bool
}

// summon reports whether the spinner will run its errand.
func (s *spinner) summon() bool { return s.state.CompareAndSwap(spinnerReady, spinnerSummoned) }

func (s *spinner) read(vectors [][]byte, deadline time.Time) (int, error) {
	for {
		n, summoned, err := s.spin(vectors)
		if summoned {
			s.errand()
		}
		if !errors.Is(err, errStalled) {
			return n, err
		}
		if !summoned || passed(deadline) {
			return s.move(vectors, deadline)
		}
	}
}

func (s *spinner) spin(vectors [][]byte) (n int, summoned bool, err error) {
	if s.tuning.spinners == 0 {
		return 0, false, errStalled
	}
	if n, err = s.try(vectors); !errors.Is(err, errStalled) {
		return n, false, err
	}
	admitted := spinning.Add(1) <= s.tuning.spinners
	if admitted {
		defer spinning.Add(-1)
		s.state.Store(spinnerReady)
	} else {
		spinning.Add(-1)
	}
	if s.yield {
		s.yield = false
		runtime.Gosched()
	}
	polling.For(s.tuning.spin, func(time.Duration) bool {
		if s.state.Load() != spinnerReady {
			return true
		}
		if s.peek() {
			n, err = s.try(vectors)
		}
		return !errors.Is(err, errStalled)
	})
	return n, s.state.Swap(spinnerAway) == spinnerSummoned, err
}

// peek leaves the socket's lock to the sender, which a read would not.
func (s *spinner) peek() bool {
	if s.look == nil {
		s.look = func(fd uintptr) { s.seen = s.ready(fd, 0) }
	}
	return s.raw.Control(s.look) != nil || s.seen
}
