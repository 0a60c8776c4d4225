package control

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"

	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// Dial connects to a listener. Another fingerprint is fault.ErrStale, a wrong secret
// fault.ErrDenied, and no answer fault.ErrUnreachable.
func Dial(ctx context.Context, hostPort string, to Credentials, c Config) (*Conn, error) {
	c, err := c.complete()
	if err != nil {
		return nil, err
	}
	g := c.greeting(Token{})
	g.Replaces = c.Replaces
	s, answer, err := handshake(ctx, hostPort, to, g)
	if err != nil {
		return nil, err
	}
	conn := newConn(s, c, answer, answer.Token)
	conn.dialed = &to
	conn.start()
	return conn, nil
}

var errSlowHandshake = fmt.Errorf("no handshake within %v", handshakeTime)

func handshake(ctx context.Context, hostPort string, to Credentials, g greeting) (*Stream, greeting, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, handshakeTime, errSlowHandshake)
	defer cancel()
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", hostPort)
	if err != nil {
		return nil, greeting{}, dialError(ctx, hostPort, err)
	}
	keep := context.AfterFunc(ctx, func() { socket.Close() })
	s := newStream(socket, tls.Client, to.clientTLS())
	g.Secret = to.Secret
	var answer greeting
	// The first write completes TLS's handshake, and so checks the fingerprint, before it sends the secret.
	if err = writeGreeting(s, g); err == nil {
		answer, err = readGreeting(s)
	}
	if !keep() || err != nil {
		s.Close()
		return nil, greeting{}, dialError(ctx, hostPort, err)
	}
	return s, answer, nil
}

func dialError(ctx context.Context, hostPort string, err error) error {
	if errors.Is(err, fault.ErrStale) || errors.As(err, new(refusal)) {
		return fmt.Errorf("connect to %s: %w", hostPort, err)
	}
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	return fmt.Errorf("%w: connect to %s: %w", fault.ErrUnreachable, hostPort, err)
}
