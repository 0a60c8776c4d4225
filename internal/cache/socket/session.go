package socket

import (
	"cmp"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// lookupTimeout is how long a lookup waits before it counts as a miss.
	lookupTimeout = time.Second
	// endGrace is how long a cancelled job still waits to hear that what it stored counts.
	endGrace = 500 * time.Millisecond
	// A server that is silent for maxSilence pings counts as lost.
	pingInterval = time.Second
	maxSilence   = 4
	// maxUnheard bounds the flushes that a caller who polls leaves running. Each is one of the server's maxWaitingCalls.
	maxUnheard = 64
)

// A Session implements proto.Session over a socket.
type Session struct {
	path    string
	conn    *net.UnixConn
	outbox  *Outbox
	drained *os.File
	epoch   uint64
	caps    proto.Caps
	arena   *arena.Arena
	running sync.WaitGroup
	silence atomic.Int32

	// done closes once cause is set.
	done  chan struct{}
	cause error
	lose  sync.Once

	mu         sync.Mutex
	lastCall   uint64
	calls      map[uint64]chan<- Message
	deliveries map[uint64]func(proto.Grant)
	notify     func(proto.Event)
	// Of the flushes whose callers have left, unheard awaits the answers and unreported is the first failure.
	unheard    []<-chan Message
	unreported error
}

// Arena returns this process's mapping of the server's arena.
func (s *Session) Arena() *arena.Arena { return s.arena }

// Caps returns the sizes of the server's tiers.
func (s *Session) Caps() proto.Caps { return s.caps }

// Done closes when the connection is lost.
func (s *Session) Done() <-chan struct{} { return s.done }

// Close tells the server that this process has drained, even if the socket is broken, and unmaps the arena.
func (s *Session) Close() {
	_, _ = s.drained.Write(binary.NativeEndian.AppendUint64(nil, 1)) // Failing that, the server waits for this process to exit.
	s.fail(proto.ErrClosed)
	s.running.Wait()
	s.drained.Close()
	s.arena.Release()
}

func (s *Session) fail(cause error) {
	s.lose.Do(func() {
		s.cause = fmt.Errorf("%w: lost the server at %s: %v", proto.ErrUnavailable, s.path, cause) //nolint:errorlint // A socket's error must not pass for a job's.
		close(s.done)
		s.conn.Close()
	})
}

// watch fails the session if the server stops answering. It counts ticks, not
// time, so that a pause of this process is not held against the server.
func (s *Session) watch() {
	ticker := time.NewTicker(pingInterval)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
			if s.silence.Add(1) > maxSilence {
				s.fail(fmt.Errorf("no answer for %v", maxSilence*pingInterval))
			}
			s.outbox.Send(0, &Ping{})
		case <-s.done:
			return
		}
	}
}

func (s *Session) receive() {
	frames := NewReader(s.conn, MaxReplyBytes)
	for {
		frame, err := frames.Next()
		if err == nil {
			err = s.dispatch(frame)
		}
		if err != nil {
			s.fail(err)
			return
		}
		s.silence.Store(0)
	}
}

func (s *Session) dispatch(frame Frame) error {
	if frame.Epoch != s.epoch {
		return fmt.Errorf("%w: a frame of another epoch", ErrProtocol)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch m := frame.Message.(type) {
	case *Grant:
		for _, extent := range m.Extents {
			if !s.arena.Contains(extent) {
				return fmt.Errorf("%w: an extent outside the arena", ErrProtocol)
			}
		}
		if deliver := s.deliveries[m.Lease]; deliver != nil {
			delete(s.deliveries, m.Lease)
			deliver(proto.Grant(*m))
		}
	case *Event:
		if s.notify != nil {
			s.notify(proto.Event(*m))
		}
	default:
		if answer := s.calls[frame.Call]; answer != nil {
			delete(s.calls, frame.Call)
			answer <- m
		}
	}
	return nil
}

// start sends a call, and returns where its answer will arrive.
func (s *Session) start(m Message) <-chan Message {
	answer := make(chan Message, 1)
	s.mu.Lock()
	s.lastCall++
	number := s.lastCall
	s.calls[number] = answer
	s.mu.Unlock()
	s.outbox.Send(number, m)
	return answer
}

// await returns an answer of type T, or the error that came in its place.
func await[T Message](ctx context.Context, s *Session, answer <-chan Message) (T, error) {
	var none T
	select {
	case m := <-answer:
		if reply, ok := m.(*Reply); ok && reply.Err != nil {
			return none, reply.Err
		}
		if wanted, ok := m.(T); ok {
			return wanted, nil
		}
		s.fail(fmt.Errorf("%w: an answer of type %T", ErrProtocol, m))
	case <-s.done:
	case <-ctx.Done():
		return none, context.Cause(ctx)
	}
	return none, s.cause
}

var errSlowLookup = fmt.Errorf("%w: the server did not answer within %v", proto.ErrUnavailable, lookupTimeout)

// Lookup implements proto.Session.
func (s *Session) Lookup(ctx context.Context, q proto.Query) (proto.Answer, error) {
	pending := s.start((*Lookup)(&q))
	ctx, cancel := context.WithTimeoutCause(ctx, lookupTimeout, errSlowLookup)
	defer cancel()
	answer, err := await[*Answer](ctx, s, pending)
	if err != nil {
		return proto.Answer{}, err
	}
	unknown := func(choice uint8) bool { return int(choice) > len(q.Others) }
	if len(q.Others) > 0 && (len(answer.Choices) != len(answer.Tiers) || slices.ContainsFunc(answer.Choices, unknown)) {
		s.fail(fmt.Errorf("%w: an answer that names no alternative for a key", ErrProtocol))
		return proto.Answer{}, s.cause
	}
	return proto.Answer(*answer), nil
}

// Release implements proto.Session.
func (s *Session) Release(hold uint64) { s.outbox.Send(0, &Release{Hold: hold}) }

// Begin implements proto.Session.
func (s *Session) Begin(b proto.Batch, deliver func(proto.Grant)) error {
	s.mu.Lock()
	for _, request := range b.Requests {
		s.deliveries[request.Lease] = deliver
	}
	s.mu.Unlock()
	s.outbox.Send(0, (*Begin)(&b))
	return nil
}

// End implements proto.Session.
func (s *Session) End(ctx context.Context, endings []proto.Ending) error {
	s.mu.Lock()
	for _, ending := range endings {
		delete(s.deliveries, ending.Lease)
	}
	s.mu.Unlock()
	answer := s.start(&End{Endings: endings})
	_, err := await[*Reply](ctx, s, answer)
	if err != nil && errors.Is(err, context.Cause(ctx)) {
		grace, cancel := context.WithTimeoutCause(context.WithoutCancel(ctx), endGrace, err)
		defer cancel()
		_, err = await[*Reply](grace, s, answer)
	}
	return err
}

// Flush implements proto.Session. The server reports a failed write only once, so
// the answers that a caller did not stay for are left to the next.
func (s *Session) Flush(ctx context.Context) error {
	s.mu.Lock()
	pending, failure := s.unheard, s.unreported
	s.unheard, s.unreported = nil, nil
	s.mu.Unlock()
	for asked := false; !asked || len(pending) > 0; pending = pending[1:] {
		if !asked && len(pending) < maxUnheard {
			pending, asked = append(pending, s.start(&Flush{})), true
		}
		_, err := await[*Reply](ctx, s, pending[0])
		if err != nil && err == context.Cause(ctx) { //nolint:errorlint // An answer can wrap the same error, if a write timed out.
			s.mu.Lock()
			defer s.mu.Unlock()
			s.unheard, s.unreported = append(s.unheard, pending...), cmp.Or(s.unreported, failure)
			return fmt.Errorf("parts are not written yet: %w", err)
		}
		failure = cmp.Or(failure, err)
	}
	return failure
}

// Stats implements proto.Session.
func (s *Session) Stats(ctx context.Context) (stats proto.Stats, err error) {
	answer, err := await[*Stats](ctx, s, s.start(&GetStats{}))
	if err == nil {
		err = json.Unmarshal([]byte(answer.JSON), &stats)
	}
	return stats, err
}

// Subscribe implements proto.Session.
func (s *Session) Subscribe(ctx context.Context, notify func(proto.Event)) error {
	s.mu.Lock()
	s.notify = notify
	s.mu.Unlock()
	_, err := await[*Reply](ctx, s, s.start(&Subscribe{}))
	return err
}
