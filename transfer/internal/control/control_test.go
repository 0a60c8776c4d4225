package control

import (
	"bytes"
	"context"
	"io"
	"net"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var _ transport.Peer = (*Conn)(nil)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func echo(_ context.Context, _ *Conn, _ byte, request []byte) ([]byte, error) { return request, nil }

func echoStream(_ *Conn, s net.Conn) { _, _ = io.Copy(s, s) }

func listen(t *testing.T, c Config) *Listener {
	c.Identity = testutil.OrPanic(NewIdentity(""))
	l := testutil.OrPanic(Listen("127.0.0.1:0", c))
	t.Cleanup(l.Close)
	return l
}

func dialAt(t *testing.T, address string, l *Listener, c Config) *Conn {
	t.Helper()
	conn, err := Dial(t.Context(), address, l.config.Identity.Credentials, c)
	testutil.Check(t, err)
	t.Cleanup(conn.Close)
	return conn
}

func dial(t *testing.T, l *Listener, c Config) *Conn { return dialAt(t, l.Addr().String(), l, c) }

func wantEcho(t *testing.T, conn *Conn, request []byte) {
	t.Helper()
	if got, err := conn.Call(t.Context(), 0, request); err != nil || !bytes.Equal(got, request) {
		t.Fatalf("an echo of %d bytes gave %d and %v", len(request), len(got), err)
	}
}

func wantStreamEcho(t *testing.T, s net.Conn, text string) {
	t.Helper()
	testutil.OrPanic(io.WriteString(s, text))
	got := make([]byte, len(text))
	if _, err := io.ReadFull(s, got); err != nil || string(got) != text {
		t.Fatalf("the stream echoed %q and %v", got, err)
	}
}

func ended(t *testing.T, conn *Conn) error {
	t.Helper()
	select {
	case <-conn.Life().Done():
	case <-time.After(20 * time.Second):
		t.Fatal("the connection lives on")
	}
	return context.Cause(conn.Life())
}

func TestEitherSideCalls(t *testing.T) {
	hello := Hello{Name: "target", Incarnation: [16]byte{7}}
	l := listen(t, Config{Hello: hello, Handler: func(ctx context.Context, conn *Conn, method byte, request []byte) ([]byte, error) {
		switch method {
		case 1:
			return nil, fault.Errorf(fault.ErrDenied, "not for %s", conn.Peer().Name)
		case 2:
			return make([]byte, MaxMessageBytes+1), nil
		}
		return conn.Call(ctx, method, request)
	}})
	conn := dial(t, l, Config{Hello: Hello{Name: "initiator"}, Handler: echo})
	if conn.Peer() != hello {
		t.Errorf("the peer is %v", conn.Peer())
	}
	_, err := conn.Call(t.Context(), 1, nil)
	testutil.WantError(t, err, fault.ErrDenied, "not for initiator")
	_, err = conn.Call(t.Context(), 2, nil)
	testutil.WantError(t, err, fault.ErrLimit, "131073")
	_, err = conn.Call(t.Context(), 0, make([]byte, MaxMessageBytes+1))
	testutil.WantError(t, err, fault.ErrLimit, "131073")
	wantEcho(t, conn, nil)
	wantEcho(t, conn, bytes.Repeat([]byte{5}, MaxMessageBytes))
}

func TestStreamsEndWithTheirConnection(t *testing.T) {
	for _, cleartext := range []bool{false, true} {
		c := Config{Hello: Hello{Cleartext: cleartext}, Stream: echoStream}
		l := listen(t, c)
		conn := dial(t, l, c)
		s := testutil.OrPanic(conn.OpenStream(t.Context()))
		wantStreamEcho(t, s, "there and back")
		l.Close()
		testutil.WantError(t, ended(t, conn), fault.ErrUnreachable, "")
		if _, err := s.Read(make([]byte, 1)); err == nil {
			t.Error("the stream outlived its connection")
		}
		_, err := conn.OpenStream(t.Context())
		testutil.WantError(t, err, fault.ErrUnreachable, "")
	}
}
