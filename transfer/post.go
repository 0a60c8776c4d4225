package transfer

import (
	"cmp"
	"context"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// quickDescriptors is how many descriptors a post works through in its caller's goroutine.
const quickDescriptors = 256

var verbs = [...]string{transport.Put: "put to", transport.Get: "get from"}

// PostOptions say what goes with a put or a get. The zero value is nothing.
type PostOptions struct {
	// Notify, unless nil, reaches the peer's [Agent.Receive] once the request's bytes are visible. It is copied.
	Notify []byte
	// After holds the request back until this event is done, such as the end of the kernel that makes its bytes.
	// Keep the event open until the request ends.
	After *device.Event
}

// Put copies local to remote. The two must have the same number of bytes, however they are cut into ranges.
func (e *Endpoint) Put(ctx context.Context, local, remote Span, opts PostOptions) *Request {
	return e.postSpans(ctx, transport.Put, local, remote, opts)
}

// Get copies remote to local, like Put.
func (e *Endpoint) Get(ctx context.Context, local, remote Span, opts PostOptions) *Request {
	return e.postSpans(ctx, transport.Get, local, remote, opts)
}

func (e *Endpoint) newMove(ctx context.Context, direction transport.Direction, local, remote []Key, opts PostOptions) (*Request, error) {
	r := e.newRequest(ctx, verbs[direction])
	r.localKeys, r.remoteKeys, r.after, r.writes = local, remote, opts.After, direction == transport.Put
	if err := checkNotification(opts.Notify); err != nil {
		return r, err
	}
	r.notification = slices.Clone(opts.Notify)
	return r, nil
}

func (e *Endpoint) postSpans(ctx context.Context, direction transport.Direction, local, remote Span, opts PostOptions) *Request {
	if e.zero() {
		return refused(errNoEndpoint)
	}
	keys := []Key{local.Key, remote.Key}
	r, refusal := e.newMove(ctx, direction, keys[:1], keys[1:], opts)
	return r.run(refusal, max(local.Count, remote.Count) <= quickDescriptors, func(wait bool) error {
		if isPlain(direction, local, remote) {
			return r.movePieces(direction, []transport.Piece{{LocalOffset: local.Offset, RemoteOffset: remote.Offset, Size: local.Size}}, wait)
		}
		here, localErr := expand("local", []Span{local})
		there, remoteErr := expand("remote", []Span{remote})
		if err := cmp.Or(localErr, remoteErr); err != nil {
			return err
		}
		return r.move(direction, everything(here, there), wait)
	})
}

// isPlain reports whether two spans are one piece that is allowed, as most are.
func isPlain(direction transport.Direction, local, remote Span) bool {
	return local.count() == 1 && remote.count() == 1 && local.Size == remote.Size && local.Size > 0 &&
		local.check() == nil && remote.check() == nil && remote.Key.region.CheckAccess(needs[direction]) == nil
}

// move plans and starts the chosen descriptors of two sides, whose keys are the request's.
func (r *Request) move(direction transport.Direction, chosen *selection, wait bool) error {
	if err := chosen.remote.allow(direction); err != nil {
		return err
	}
	pieces, err := chosen.pair()
	if err != nil {
		return err
	}
	return r.movePieces(direction, pieces, wait)
}

// movePieces plans and starts pieces that have been checked against the request's keys, and stay as they are until it ends.
func (r *Request) movePieces(direction transport.Direction, pieces []transport.Piece, wait bool) error {
	if err := r.enter(wait); err != nil {
		return err
	}
	b, err := r.bindOwn(pieces, wait)
	if err == nil {
		b.start(r, direction)
	}
	return err
}

// FetchAdd adds to the 64-bit word at an offset that is a multiple of 8. [Request.Value] is what the word held.
// It is atomic against all atomic operations of peers, and against the target's own: its CPU's in host
// memory, its kernels' in GPU memory. If it fails in flight it may have happened, and it never happens twice.
// The word cannot be in a file, nor in OpenCL memory that is not pinned.
func (e *Endpoint) FetchAdd(ctx context.Context, key Key, offset int64, delta uint64) *Request {
	return e.postAtomic(ctx, "fetch-add at", key, offset, memory.Atomic{Value: delta})
}

// CompareAndSwap sets the word to value if it holds expected, and is otherwise like FetchAdd.
func (e *Endpoint) CompareAndSwap(ctx context.Context, key Key, offset int64, expected, value uint64) *Request {
	return e.postAtomic(ctx, "compare-and-swap at", key, offset, memory.Atomic{Swap: true, Compare: expected, Value: value})
}

func (e *Endpoint) postAtomic(ctx context.Context, verb string, key Key, offset int64, op memory.Atomic) *Request {
	if e.zero() {
		return refused(errNoEndpoint)
	}
	r := e.newRequest(ctx, verb)
	r.remoteKeys, r.writes = []Key{key}, true
	refusal := key.region.CheckAtomic(offset)
	if key == (Key{}) {
		refusal = fault.Invalidf("the zero Key")
	}
	return r.run(refusal, true, func(wait bool) error {
		if err := r.enter(wait); err != nil {
			return err
		}
		s := r.session.Load()
		path, remote, err := s.route(r.ctx, nil, r.remotes[0], wait)
		if err == nil {
			r.handedOn.Store(remote.Mapped() != nil)
			s.links[path].Atomic(r.ctx, remote, offset, op, func(old uint64, err error) {
				if r.value = old; err != nil && remote.Mapped() == nil {
					e.agent.fence.note(s)
				}
				r.moved(err)
			})
		}
		return err
	})
}
