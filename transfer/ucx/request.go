package ucx

import (
	"container/list"
	"context"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// maxLosses is how many sessions may fail under a request before it fails too.
const maxLosses = 3

// A request is a put or get of a list. Once submitted, it belongs to the driver's loop.
type request struct {
	ctx       context.Context
	list      *transport.List
	direction transport.Direction
	// attaches, with an empty list, only asks for a session that takes this remote's key.
	attaches *remote
	done     func(error)

	unwatch func() bool
	// queued is its place in the driver's queue, while it has operations left to post.
	queued *list.Element
	// piece and offset are where its next operation begins.
	piece  int
	offset int64
	// started says that the present session has had some of its operations.
	started  bool
	finished bool
	// cutShort is why some of its operations will never be posted, or have been refused.
	cutShort error
	// drainBy is when its session is given up, if its context has ended.
	drainBy time.Time
	losses  int
}

func (r *request) allPosted() bool { return r.piece == len(r.list.Pieces) }

// post hands the next operation to UCX.
func (r *request) post(s *session, locals registrations) (f flight, err error) {
	if pieces := r.packable(r.list.Pieces[r.piece:], s.packedBytes); len(pieces) > 1 {
		return r.postPack(s, pieces)
	}
	piece := &r.list.Pieces[r.piece]
	near, far := locals[r.list.Locals[piece.Local]].memory, r.list.Remotes[piece.Remote].(*remote)
	key, err := s.keyOf(far)
	if err != nil {
		return f, err
	}
	move := (*ucp.Endpoint).Put
	if r.direction == transport.Get {
		move = (*ucp.Endpoint).Get
	}
	f.bytes = min(piece.Size-r.offset, maxOperationBytes)
	f.operation, err = move(s.endpoint, near, piece.LocalOffset+r.offset, f.bytes, key, far.Address+uint64(piece.RemoteOffset+r.offset))
	if r.offset += f.bytes; r.offset == piece.Size {
		r.piece, r.offset = r.piece+1, 0
	}
	return f, err
}

// rewind readies the request for the next session, or returns the error with which it ends.
func (r *request) rewind(failure error) error {
	if failure != nil {
		r.losses++
	}
	switch {
	case r.ctx.Err() != nil:
		return context.Cause(r.ctx)
	case r.losses == maxLosses:
		return fault.Errorf(fault.ErrUnreachable, "UCX failed %d times: %v", maxLosses, failure)
	}
	r.piece, r.offset, r.started = 0, 0, false
	return nil
}
