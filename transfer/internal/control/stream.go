package control

import (
	"context"
	"crypto/tls"
	"io"
	"net"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// A Stream is the net.Conn that OpenStream returns and Config.Stream gets.
type Stream struct {
	net.Conn
	carrier *carrier
	owner   *Conn
	busy    atomic.Pointer[func() bool]
}

// A carrier is what lies under TLS.
type carrier struct {
	net.Conn
	via io.ReadWriter
}

func (c *carrier) Read(p []byte) (int, error)  { return c.via.Read(p) }
func (c *carrier) Write(p []byte) (int, error) { return c.via.Write(p) }

func newStream(socket net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) *Stream {
	nofork.Mark(socket)
	under := &carrier{Conn: socket, via: socket}
	return &Stream{Conn: side(under, config), carrier: under}
}

// Socket returns the TCP connection under the stream. A user who replaces it with a duplicate
// has to close that when the connection ends.
func (s *Stream) Socket() *net.TCPConn { return s.carrier.Conn.(*net.TCPConn) }

// Encrypted reports whether the stream is under TLS.
func (s *Stream) Encrypted() bool { return s.Conn != s.carrier.Conn }

// ChecksGets reports whether the stream's gets carry checksums.
func (s *Stream) ChecksGets() bool { return !s.Encrypted() && s.owner.peer.CheckGets }

// Reroute makes TLS read and write its records through via, for a user who buffers
// or polls the socket. It is called before the stream is used.
func (s *Stream) Reroute(via io.ReadWriter) { s.carrier.via = via }

// ReportBusy tells the connection how to ask whether the stream still awaits replies, when the peer is leaving.
func (s *Stream) ReportBusy(busy func() bool) { s.busy.Store(&busy) }

// Close closes the socket without TLS's farewell, which could wait for a stopped peer.
func (s *Stream) Close() error {
	if s.owner != nil {
		s.owner.mu.Lock()
		delete(s.owner.streams, s)
		s.owner.mu.Unlock()
	}
	return s.carrier.Close()
}

// OpenStream opens another stream to the listener. It closes with the connection.
func (c *Conn) OpenStream(ctx context.Context) (net.Conn, error) {
	if c.dialed == nil {
		return nil, fault.Invalidf("only the side that dialed can open a stream")
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(c.life, func() { cancel(context.Cause(c.life)) })()

	s, _, err := handshake(ctx, c.RemoteAddr().String(), *c.dialed, c.config.greeting(c.token))
	if err != nil {
		return nil, err
	}
	if c.cleartext() {
		// The listener waits for this byte, so TLS cannot have read ahead into the cleartext.
		s.Conn = s.carrier.Conn
		if _, err = s.Write([]byte{0}); err != nil {
			err = fault.Errorf(fault.ErrUnreachable, "open a stream: %v", err)
		}
	}
	if err == nil {
		err = c.adopt(s)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (c *Conn) cleartext() bool {
	return c.config.Hello.Cleartext && c.peer.Cleartext && c.config.Hello.CheckGets == c.peer.CheckGets
}

// adopt ties a stream to the connection's life.
func (c *Conn) adopt(s *Stream) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.life.Err() != nil {
		return context.Cause(c.life)
	}
	if len(c.streams) == MaxStreams {
		return fault.Errorf(fault.ErrLimit, "a connection has at most %d streams", MaxStreams)
	}
	if len(c.streams) > 0 && c.dialed == nil {
		if err := fdlimit.Spare(); err != nil {
			return fault.Errorf(fault.ErrLimit, "no further stream: %v", err)
		}
	}
	s.owner = c
	c.streams[s] = struct{}{}
	return nil
}
