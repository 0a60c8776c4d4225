// Package control connects two agents: it authenticates them, carries their calls,
// notices when one is lost, and opens further streams between them.
package control

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// The limits. docs/reference/protocols.md says what happens past each.
const (
	// MaxMessageBytes bounds a call's request and its answer.
	MaxMessageBytes = 128 << 10
	// MaxStreams bounds a connection's streams.
	MaxStreams = 64

	maxNameBytes   = 255
	maxCalls       = 128
	maxConns       = 4096
	maxStrangers   = 256
	handshakeTime  = 10 * time.Second
	defaultSilence = 10 * time.Second
)

// Hello is what each side says of itself.
type Hello struct {
	Name        string
	Incarnation [16]byte
	// Cleartext offers streams without TLS. It takes both sides.
	Cleartext bool
	// CheckGets limits that offer to streams whose gets carry checksums.
	CheckGets bool
}

// A Handler answers a call. Handlers run concurrently, may keep request, and get conn.Life() as ctx.
// An error crosses with fault.Encode.
type Handler func(ctx context.Context, conn *Conn, method byte, request []byte) ([]byte, error)

// Config is one side's part in its connections.
type Config struct {
	// Identity is needed only to listen.
	Identity *Identity
	Hello    Hello
	Log      *slog.Logger
	// Silence is how long a peer may say nothing before it is lost. 0 is 10 s.
	Silence time.Duration
	Handler Handler
	// Replaces, when dialing, is a connection that this side has lost. The listener ends it before it
	// answers, so that what is left in its sockets cannot land on top of the new one's bytes.
	Replaces Token
	// Stream serves a stream that the peer has opened, on a goroutine of its own. The stream is closed when it returns.
	Stream func(conn *Conn, stream net.Conn)
}

func (c Config) complete() (Config, error) {
	if len(c.Hello.Name) > maxNameBytes {
		return c, fault.Invalidf("a name of %d bytes, where the most is %d", len(c.Hello.Name), maxNameBytes)
	}
	if c.Silence < 0 {
		return c, fault.Invalidf("a silence of %v", c.Silence)
	}
	c.Silence = cmp.Or(c.Silence, defaultSilence)
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	return c, nil
}
