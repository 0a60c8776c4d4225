package control

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

const (
	acceptPause = 10 * time.Millisecond
	// crowdTime is how long a full set of strangers may go without one of them authenticating, before they count as junk.
	crowdTime = time.Second
)

// A Listener accepts connections and their streams.
type Listener struct {
	socket  net.Listener
	config  Config
	tls     *tls.Config
	running sync.WaitGroup

	mu        sync.Mutex
	closed    bool
	strangers []net.Conn // not yet authenticated, oldest first
	// progressed is when a stranger last authenticated, or came when there was none.
	progressed time.Time
	conns      map[Token]*Conn
}

// Listen listens on a TCP address.
func Listen(address string, c Config) (*Listener, error) {
	c, err := c.complete()
	if err != nil {
		return nil, err
	}
	if c.Identity == nil {
		return nil, fault.Invalidf("a listener needs an identity")
	}
	var options net.ListenConfig
	options.SetMultipathTCP(false)
	socket, err := options.Listen(context.Background(), "tcp", address)
	if err != nil {
		return nil, err
	}
	return serve(socket, c), nil
}

func serve(socket net.Listener, c Config) *Listener {
	nofork.Mark(socket)
	l := &Listener{socket: socket, config: c, tls: c.Identity.serverTLS(), conns: map[Token]*Conn{}}
	l.running.Go(l.accept)
	return l
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() net.Addr { return l.socket.Addr() }

// Close ends the listener's connections, and waits for their handlers and streams.
// It first gives each peer a moment to collect the answers that it is owed.
func (l *Listener) Close() {
	l.socket.Close()
	l.mu.Lock()
	if !l.closed {
		for _, conn := range l.conns {
			l.running.Go(conn.leave)
		}
	}
	l.closed = true
	l.evict(0)
	l.mu.Unlock()
	l.running.Wait()
}

func (l *Listener) accept() {
	for failing := false; ; {
		for l.crowded() {
			time.Sleep(minInterval)
		}
		socket, err := l.socket.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		l.mu.Lock()
		switch {
		case err != nil:
			// Descriptors have probably run out, and strangers may be holding them.
			l.evict((len(l.strangers) + 1) / 2)
		case l.closed:
			socket.Close()
		default:
			if l.evict(maxStrangers - 1); len(l.strangers) == 0 {
				l.progressed = time.Now()
			}
			l.strangers = append(l.strangers, socket)
			l.running.Go(func() { l.receive(socket) })
		}
		l.mu.Unlock()
		if err != nil {
			if !failing {
				l.config.Log.Warn("cannot accept connections for now: check the limit on open files (ulimit -n)", "error", err)
			}
			time.Sleep(acceptPause)
		}
		failing = err != nil
	}
}

// crowded reports whether many true peers seem to have come at once. The rest then wait in the kernel's queue.
func (l *Listener) crowded() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.strangers) >= maxStrangers && time.Since(l.progressed) < crowdTime
}

// evict drops the oldest strangers. Refusing the newest instead would let idle connections lock everyone out.
func (l *Listener) evict(keep int) {
	for len(l.strangers) > keep {
		l.strangers[0].Close()
		l.strangers = slices.Delete(l.strangers, 0, 1)
	}
}

func (l *Listener) receive(socket net.Conn) {
	s := newStream(socket, tls.Server, l.tls)
	defer s.Close()
	_ = s.SetDeadline(time.Now().Add(handshakeTime)) // It fails only on a closed socket, as the next read will.
	g, err := readGreeting(s)
	if err == nil && subtle.ConstantTimeCompare(g.Secret[:], l.config.Identity.Secret[:]) != 1 {
		err = refusal{fault.Errorf(fault.ErrDenied, "the address has the wrong secret")}
	}
	l.mu.Lock()
	l.strangers = slices.DeleteFunc(l.strangers, func(c net.Conn) bool { return c == socket })
	if err == nil {
		l.progressed = time.Now()
	}
	l.mu.Unlock()
	switch {
	case err != nil:
	case g.Token == Token{}:
		err = l.serveConn(s, g)
	default:
		err = l.serveStream(s, g)
	}
	if err != nil {
		l.config.Log.Debug("turned a connection away", "from", socket.RemoteAddr(), "error", err)
	}
	if errors.As(err, new(refusal)) {
		_ = writeRefusal(s, err) // The socket closes either way.
	}
}

func (l *Listener) serveConn(s *Stream, g greeting) error {
	if old := l.find(g.Replaces); old != nil {
		old.Close()
	}
	var t Token
	rand.Read(t[:])
	conn := newConn(s, l.config, g, t)
	if err := l.enroll(conn); err != nil {
		return err
	}
	defer func() {
		conn.Close()
		l.mu.Lock()
		delete(l.conns, t)
		l.mu.Unlock()
	}()
	if err := errors.Join(writeGreeting(s, l.config.greeting(t)), s.SetDeadline(time.Time{})); err != nil {
		return err
	}
	conn.start()
	<-conn.life.Done()
	return nil
}

func (l *Listener) find(t Token) *Conn {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conns[t]
}

func (l *Listener) enroll(conn *Conn) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return fault.ErrClosed
	}
	if len(l.conns) == maxConns {
		return refusal{fault.Errorf(fault.ErrLimit, "the agent already has %d connections", maxConns)}
	}
	l.conns[conn.token] = conn
	return nil
}

func (l *Listener) serveStream(s *Stream, g greeting) error {
	conn := l.find(g.Token)
	if l.config.Stream == nil {
		return refusal{fault.Errorf(fault.ErrNoPath, "the agent takes no streams")}
	}
	if conn == nil || !conn.running.Enter() {
		return refusal{fault.Errorf(fault.ErrUnreachable, "the stream's connection has ended")}
	}
	defer conn.running.Leave()
	if err := conn.adopt(s); err != nil {
		return refusal{err}
	}
	if err := writeGreeting(s, l.config.greeting(g.Token)); err != nil {
		return err
	}
	if conn.cleartext() {
		s.Conn = s.carrier.Conn
		if _, err := io.ReadFull(s, make([]byte, 1)); err != nil {
			return fmt.Errorf("leave TLS: %w", err)
		}
	}
	if err := s.SetDeadline(time.Time{}); err != nil {
		return err
	}
	l.config.Stream(conn, s)
	return nil
}
