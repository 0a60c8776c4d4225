package transfer

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

const (
	// spinTime is how long Wait polls before it sleeps. Waking a thread takes longer than a small transfer does.
	spinTime = time.Millisecond
	// A yield wakes a thread, and may move a transport's goroutine away from the core that has its bytes in cache.
	// So the first comes only when a round trip should be over, and the others seldom.
	selfishTime, yieldPeriod = 30 * time.Microsecond, 200 * time.Microsecond
)

// A Request is an operation in flight. It ends at the latest when the context that it was posted with does,
// or after [Options.Timeout] if that has no deadline. It needs no release.
type Request struct {
	endpoint *Endpoint
	verb     string
	// number counts the endpoint's requests from 1. It is 0 for one that Flush does not report.
	number uint64
	ctx    context.Context
	cancel context.CancelCauseFunc
	// stopTimer is nil until the agent's timeout runs. The endpoint's mutex guards it.
	stopTimer func()

	// These do not change once the request is in flight, so whoever ends a region can find its users.
	localKeys, remoteKeys []Key
	notification          []byte
	after                 *device.Event
	// writes says that it changes the peer's memory, and so has to pass the fence.
	writes bool
	// selection is set for a post by index, and goes back to its pool with the request's end.
	selection *selection
	// handedOn says that the work may have gone to a new goroutine, which waits behind the poster until that yields.
	handedOn atomic.Bool

	// session, locals and remotes are what the request has entered.
	session atomic.Pointer[session]
	locals  []*memory.Area
	remotes []*remoteRegion

	// landed is set while only the notification is left, which the end of a region must not cancel:
	// the target may deregister as soon as it has received it.
	landed atomic.Bool
	done   chan struct{}
	err    error
	value  uint64
}

// Wait waits for the request to end, and returns its error. If ctx ends first it cancels the request
// and still waits, so that the local memory is always the caller's again afterwards.
// It polls for 1 ms before it sleeps, on at most a quarter of the cores. [Request.Done] does not poll.
func (r *Request) Wait(ctx context.Context) error {
	r = r.orRefused()
	if r.spin(); r.ended() {
		return r.err
	}
	select {
	case <-r.done:
	case <-ctx.Done():
		r.cancel(context.Cause(ctx))
		<-r.done
	}
	return r.err
}

func (r *Request) spin() {
	if r.ended() || !polling.Begin() {
		return
	}
	defer polling.End()
	yieldAt := selfishTime
	polling.For(spinTime, func(spun time.Duration) bool {
		if !r.ended() && (spun > yieldAt || r.handedOn.Load()) {
			yieldAt = spun + yieldPeriod
			runtime.Gosched()
		}
		return r.ended()
	})
}

func (r *Request) ended() bool { return isClosed(r.done) }

func isClosed(signal <-chan struct{}) bool {
	select {
	case <-signal:
		return true
	default:
		return false
	}
}

// Done closes when the request has ended. Wait then returns at once.
func (r *Request) Done() <-chan struct{} { return r.orRefused().done }

// Cancel makes the request end soon, with context.Canceled unless it succeeds first. It does not wait for that.
func (r *Request) Cancel() { r.orRefused().cancel(context.Canceled) }

// Value returns what the word held before an atomic operation, once that has succeeded, and otherwise 0.
func (r *Request) Value() uint64 {
	if r == nil || !r.ended() || r.err != nil {
		return 0
	}
	return r.value
}
