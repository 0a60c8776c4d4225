package tcp

import (
	"context"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func (l *link) Add(ctx context.Context, sums []transport.Sum, done func(error)) {
	l.submit(withSums(ctx, &transport.List{}, sums, done))
}

// PutAndAdd implements transport.Joiner, with one frame.
func (l *link) PutAndAdd(ctx context.Context, list *transport.List, sums []transport.Sum, done func(error)) bool {
	fits := list.Bytes <= transport.JoinedBytes && len(sums) <= memory.MaxSums && len(list.Pieces)+len(sums) <= maxFramePieces
	if fits {
		l.submit(withSums(ctx, list, sums, done))
	}
	return fits
}

// withSums returns a put of the list, and of a further piece for each sum, whose bytes are its delta.
func withSums(ctx context.Context, put *transport.List, sums []transport.Sum, done func(error)) *request {
	deltas := &memory.Area{Description: memory.Description{Size: int64(len(sums)) * wordBytes}}
	deltas.Bytes = make([]byte, deltas.Size)
	list := &transport.List{
		Locals: append(slices.Clip(put.Locals), deltas), Remotes: slices.Clip(put.Remotes),
		Pieces: slices.Grow(slices.Clip(put.Pieces), len(sums)), Bytes: put.Bytes + deltas.Size,
	}
	for i, s := range sums {
		if i == 0 || s.Remote != sums[i-1].Remote {
			list.Remotes = append(list.Remotes, s.Remote)
		}
		order.PutUint64(deltas.Bytes[i*wordBytes:], s.Delta)
		list.Pieces = append(list.Pieces, transport.Piece{
			Local: uint32(len(put.Locals)), Remote: uint32(len(list.Remotes) - 1), LocalOffset: int64(i) * wordBytes, RemoteOffset: s.Offset, Size: wordBytes,
		})
	}
	gathers := slices.ContainsFunc(put.Locals, func(a *memory.Area) bool { return a.Bytes == nil })
	return &request{ctx: ctx, op: opPutAndAdd, list: list, gathers: gathers, sums: len(sums), done: done}
}

// countSums reads how many of a frame's last pieces are words to add to.
func (s *server) countSums(h head) (int, error) {
	if h.op != opPutAndAdd {
		return 0, nil
	}
	field, err := s.in.next(2)
	if err != nil {
		return 0, err
	}
	count := int(order.Uint16(field))
	if count == 0 || count > min(h.pieces, memory.MaxSums) {
		return 0, fmt.Errorf("%w: %d sums among %d pieces", errMalformed, count, h.pieces)
	}
	return count, nil
}

func (s *server) putAndAdd(h head, count int, refused error) (failed, broken error) {
	sums, deltaBytes := make([]memory.Sum, count), int64(count)*wordBytes
	for i := 0; i < count && refused == nil; i++ {
		word := s.spans[h.pieces-count+i]
		if word.Size != wordBytes {
			return nil, fmt.Errorf("%w: a sum of %d bytes", errMalformed, word.Size)
		}
		sums[i], refused = memory.Sum{Area: word.Area, Offset: word.Offset}, word.Area.CheckAtomic(word.Offset)
		if refused == nil && (i == 0 || word.Area != sums[i-1].Area) {
			refused = s.env.Engine.CheckWord(word.Area, word.Offset)
		}
	}
	if refused != nil {
		s.release()
		return refused, s.in.discard(h.size)
	}
	if h.pieces > count {
		if failed, broken = s.in.land(s.life, s.spans[:h.pieces-count], h.size-deltaBytes, s); broken != nil {
			return nil, broken
		}
	}
	s.release() // The deltas may be long in coming.
	deltas, broken := s.in.next(deltaBytes)
	if failed != nil || broken != nil {
		return failed, broken
	}
	for i := range sums {
		sums[i].Delta = order.Uint64(deltas[i*wordBytes:])
	}
	if err := s.hold(); err != nil {
		return err, nil
	}
	if failed = s.env.Engine.Add(s.life, sums); failed == nil {
		s.out.own = head{op: opDone}.appendTo(s.out.own)
	}
	return failed, nil
}
