package control

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

func TestIdentityFollowsItsSecret(t *testing.T) {
	of := func(secret string) Credentials { return testutil.OrPanic(NewIdentity(secret)).Credentials }
	a, b, random := of("a"), of("b"), of("")
	if a != of("a") || a.Secret == b.Secret || a.Fingerprint == b.Fingerprint || random == of("") {
		t.Error("equal secrets, and only those, must give equal credentials")
	}
}

func TestDialNamesWhatIsWrong(t *testing.T) {
	l := listen(t, Config{})
	good, address := l.config.Identity.Credentials, l.Addr().String()
	_, err := Dial(t.Context(), address, Credentials{Secret: good.Secret}, Config{})
	testutil.WantError(t, err, fault.ErrStale, "fingerprint")
	_, err = Dial(t.Context(), address, Credentials{Fingerprint: good.Fingerprint}, Config{})
	testutil.WantError(t, err, fault.ErrDenied, "wrong secret")
	_, err = Dial(t.Context(), address, good, Config{Hello: Hello{Name: strings.Repeat("n", 256)}})
	testutil.WantError(t, err, fault.ErrInvalid, "256")

	relay := testutil.NewRelay(t, address)
	relay.Down.StallAfter(0)
	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
	defer cancel()
	_, err = Dial(ctx, relay.Address, good, Config{})
	testutil.WantError(t, err, fault.ErrUnreachable, relay.Address)
	testutil.WantError(t, err, context.DeadlineExceeded, "")
}

func TestAnotherVersionIsToldWhy(t *testing.T) {
	l := listen(t, Config{})
	client := testutil.OrPanic(tls.Dial("tcp", l.Addr().String(), l.config.Identity.clientTLS()))
	defer client.Close()
	testutil.OrPanic(io.WriteString(client, "TLPH\x02\x00\x00\x00\x00"))
	_, err := readGreeting(client)
	testutil.WantError(t, err, fault.ErrInvalid, "version 2")
}

func TestOnlyTwoConsentsGiveCleartext(t *testing.T) {
	const data, call = "bytes on a stream", "bytes in a call"
	for _, c := range [][2]bool{{false, false}, {true, false}, {false, true}, {true, true}} {
		l := listen(t, Config{Hello: Hello{Cleartext: c[0]}, Handler: echo, Stream: echoStream})
		relay := testutil.NewRelay(t, l.Addr().String())
		conn := dialAt(t, relay.Address, l, Config{Hello: Hello{Cleartext: c[1]}})
		wantEcho(t, conn, []byte(call))
		wantStreamEcho(t, testutil.OrPanic(conn.OpenStream(t.Context())), data)
		if heard := relay.Up.Heard([]byte(data)); heard != (c[0] && c[1]) {
			t.Errorf("with cleartext %v, heard the data: %v", c, heard)
		}
		for _, private := range [][]byte{[]byte(call), l.config.Identity.Secret[:], conn.token[:]} {
			if relay.Up.Heard(private) || relay.Down.Heard(private) {
				t.Errorf("with cleartext %v, heard %q", c, private)
			}
		}
	}
}

func TestStreamsAreBoundAndBounded(t *testing.T) {
	l := listen(t, Config{Stream: echoStream})
	conn := dial(t, l, Config{})
	_, _, err := handshake(t.Context(), l.Addr().String(), *conn.dialed, conn.config.greeting(Token{1}))
	testutil.WantError(t, err, fault.ErrUnreachable, "connection has ended")
	for range MaxStreams {
		testutil.OrPanic(conn.OpenStream(t.Context()))
	}
	_, _, err = handshake(t.Context(), l.Addr().String(), *conn.dialed, conn.config.greeting(conn.token))
	testutil.WantError(t, err, fault.ErrLimit, "64 streams")
}

func TestConnectionsAreBounded(t *testing.T) {
	l := listen(t, Config{})
	l.mu.Lock()
	for i := range maxConns {
		l.conns[Token{1, byte(i), byte(i >> 8)}] = nil
	}
	l.mu.Unlock()
	_, err := Dial(t.Context(), l.Addr().String(), l.config.Identity.Credentials, Config{})
	l.mu.Lock()
	clear(l.conns)
	l.mu.Unlock()
	testutil.WantError(t, err, fault.ErrLimit, "4096 connections")
}

func TestStrangersLockNobodyOut(t *testing.T) {
	l := listen(t, Config{Handler: echo})
	earlier := dial(t, l, Config{})
	var strangers []net.Conn
	for i := range 2 * maxStrangers {
		stranger := testutil.OrPanic(net.Dial("tcp", l.Addr().String()))
		defer stranger.Close()
		if strangers = append(strangers, stranger); i%8 == 1 {
			testutil.OrPanic(io.WriteString(stranger, "GET / HTTP/1.1\r\n\r\n"))
		}
	}
	wantEcho(t, dial(t, l, Config{}), []byte("new"))
	wantEcho(t, earlier, []byte("old"))
	_ = strangers[0].SetDeadline(time.Now().Add(handshakeTime / 2))
	_, err := strangers[0].Read(make([]byte, 1))
	testutil.WantError(t, err, io.EOF, "")
}

func TestACrowdOfTruePeersIsLetIn(t *testing.T) {
	l := listen(t, Config{})
	var sockets []net.Conn
	for range maxStrangers + 50 {
		sockets = append(sockets, testutil.OrPanic(net.Dial("tcp", l.Addr().String())))
		defer sockets[len(sockets)-1].Close()
		// As if others were authenticating, however slow this machine is.
		l.mu.Lock()
		l.progressed = time.Now().Add(time.Hour)
		l.mu.Unlock()
	}
	g := l.config.greeting(Token{})
	g.Secret = l.config.Identity.Secret
	for _, i := range []int{0, maxStrangers} {
		s := tls.Client(sockets[i], l.config.Identity.clientTLS())
		if err := errors.Join(writeGreeting(s, g), testutil.ErrOf(readGreeting(s))); err != nil {
			t.Fatalf("peer %d: %v", i, err)
		}
	}
}

// This pins version 1's greeting, and what a later release may add to it.
func TestGreetingHasRoomToGrow(t *testing.T) {
	body := strings.Repeat("s", 32) + strings.Repeat("t", 16) + strings.Repeat("r", 16) + strings.Repeat("i", 16) +
		"\x00\xca\x9a\x3b\x00\x00\x00\x00" + "\x01\x00\x00\x00\x00\x00\x00\x80" + "\x03a\x1bb" + "more"
	g := testutil.OrPanic(readGreeting(strings.NewReader("TLPH\x01\x00\x00\x68\x00" + body)))
	want := Hello{Name: "a\ufffdb", Incarnation: [16]byte([]byte(body[64:])), Cleartext: true}
	if g.hello() != want || g.Silence != time.Second || g.Secret[31] != 's' || g.Token[0] != 't' || g.Replaces[0] != 'r' {
		t.Errorf("got %+v", g)
	}
}

type exhausted struct {
	net.Listener
	failures atomic.Int32
}

func (e *exhausted) Accept() (net.Conn, error) {
	if e.failures.Add(1) <= 3 {
		return nil, syscall.EMFILE
	}
	return e.Listener.Accept()
}

func TestAcceptOutlastsAShortageOfDescriptors(t *testing.T) {
	config := testutil.OrPanic(Config{Identity: testutil.OrPanic(NewIdentity("")), Handler: echo}.complete())
	l := serve(&exhausted{Listener: testutil.OrPanic(net.Listen("tcp", "127.0.0.1:0"))}, config)
	defer l.Close()
	wantEcho(t, dial(t, l, Config{}), []byte("served"))
}
