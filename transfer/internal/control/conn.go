package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/use"
)

const (
	beatsPerSilence = 4
	looksPerSilence = 8
	minInterval     = time.Millisecond
)

// A Conn is an authenticated connection between two agents. It is a transport.Peer.
type Conn struct {
	stream  *Stream
	config  Config
	peer    Hello
	token   Token
	dialed  *Credentials // nil on the listener's side
	beat    time.Duration
	life    context.Context
	end     context.CancelCauseFunc
	running *use.Count
	heard   atomic.Bool

	outbox  chan message
	free    chan uint16 // the numbers that no call of ours has
	callers [maxCalls]atomic.Pointer[chan message]
	serving atomic.Int32

	mu      sync.Mutex
	streams map[*Stream]struct{}
}

func newConn(s *Stream, config Config, peer greeting, t Token) *Conn {
	c := &Conn{
		stream: s, config: config, peer: peer.hello(), token: t,
		beat:    max(peer.Silence/beatsPerSilence, minInterval),
		running: use.New(),
		outbox:  make(chan message, 2*maxCalls+1), // calls, answers and a farewell, so sending never waits
		free:    make(chan uint16, maxCalls),
		streams: map[*Stream]struct{}{},
	}
	c.life, c.end = context.WithCancelCause(context.Background())
	for number := range uint16(maxCalls) {
		c.free <- number
	}
	return c
}

func (c *Conn) start() {
	for _, loop := range []func() error{c.read, c.write, c.watch} {
		c.spawn(func() { c.Break(loop()) })
	}
}

// spawn runs f on a goroutine that Close waits for, unless the connection has closed.
func (c *Conn) spawn(f func()) {
	if c.running.Enter() {
		go func() {
			defer c.running.Leave()
			f()
		}()
	}
}

// Peer returns what the other side said of itself.
func (c *Conn) Peer() Hello { return c.peer }

// Token returns the name by which a later connection replaces this one.
func (c *Conn) Token() Token { return c.token }

// RemoteAddr returns the other side's network address.
func (c *Conn) RemoteAddr() net.Addr { return c.stream.RemoteAddr() }

// Life ends with the connection. Its cause wraps fault.ErrUnreachable or fault.ErrClosed.
func (c *Conn) Life() context.Context { return c.life }

// Break ends the connection and closes its streams. Only the first cause is kept.
func (c *Conn) Break(cause error) {
	if !errors.Is(cause, fault.ErrUnreachable) && !errors.Is(cause, fault.ErrClosed) {
		cause = fmt.Errorf("%w: lost %q at %s: %w", fault.ErrUnreachable, c.peer.Name, c.RemoteAddr(), cause)
	}
	c.end(cause)
	c.stream.Close()
	c.mu.Lock()
	streams := c.streams
	c.streams = nil
	c.mu.Unlock()
	for s := range streams {
		s.Close()
	}
}

// Close ends the connection and waits for its handlers, so a handler must call Break instead.
func (c *Conn) Close() {
	c.Break(fault.ErrClosed)
	<-c.running.End()
}

// watch counts looks instead of reading the clock: a ticker drops the ticks
// that this process sleeps through, so its own pause is not held against the peer.
func (c *Conn) watch() error {
	ticker := time.NewTicker(max(c.config.Silence/looksPerSilence, minInterval))
	defer ticker.Stop()
	for quiet := 0; quiet < looksPerSilence; {
		select {
		case <-c.life.Done():
			return context.Cause(c.life)
		case <-ticker.C:
		}
		quiet++
		if c.heard.Swap(false) {
			quiet = 0
		}
	}
	return fmt.Errorf("it has been silent for %v", c.config.Silence)
}
