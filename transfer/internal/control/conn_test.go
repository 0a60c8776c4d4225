package control

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

func TestSilenceEndsOnlyACutConnection(t *testing.T) {
	t.Parallel()
	const silence = 3 * time.Second
	l := listen(t, Config{Handler: echo, Silence: time.Hour})
	relay := testutil.NewRelay(t, l.Addr().String())
	conn := dialAt(t, relay.Address, l, Config{Silence: silence})
	time.Sleep(2 * silence)
	wantEcho(t, conn, []byte("still there"))
	relay.Down.StallAfter(0)
	_, err := conn.Call(t.Context(), 0, nil)
	testutil.WantError(t, err, fault.ErrUnreachable, "silent for 3s")
}

func TestAbandonedCallsStayBounded(t *testing.T) {
	var running atomic.Int32
	proceed := make(chan struct{})
	l := listen(t, Config{Handler: func(_ context.Context, _ *Conn, _ byte, request []byte) ([]byte, error) {
		running.Add(1)
		<-proceed
		return request, nil
	}})
	conn := dial(t, l, Config{})
	ctx, cancel := context.WithCancel(t.Context())
	var callers sync.WaitGroup
	var cancelled atomic.Int32
	for range 3 * maxCalls {
		callers.Go(func() {
			if _, err := conn.Call(ctx, 0, []byte("abandoned")); err == context.Canceled { //nolint:errorlint // It is the cause itself.
				cancelled.Add(1)
			}
		})
	}
	for running.Load() < maxCalls {
		time.Sleep(time.Millisecond)
	}
	cancel()
	callers.Wait()
	if running.Load() != maxCalls || cancelled.Load() != 3*maxCalls {
		t.Errorf("%d handlers ran, and %d calls were cancelled", running.Load(), cancelled.Load())
	}
	close(proceed)
	wantEcho(t, conn, []byte("gets its own answer"))
}

func TestPeerThatBreaksTheRulesIsDropped(t *testing.T) {
	for why, input := range map[string][]byte{
		"calls in flight": bytes.Repeat(message{kind: kindCall}.appendTo(nil), maxCalls+1),
		"was not made":    message{kind: kindAnswer}.appendTo(nil),
		"131073 bytes":    message{kind: kindCall, body: make([]byte, MaxMessageBytes+1)}.appendTo(nil)[:messageHeadBytes],
	} {
		accepted := make(chan *Conn, maxCalls+1)
		l := listen(t, Config{Handler: func(ctx context.Context, conn *Conn, _ byte, _ []byte) ([]byte, error) {
			accepted <- conn
			<-ctx.Done()
			return nil, nil
		}})
		s, _, err := handshake(t.Context(), l.Addr().String(), l.config.Identity.Credentials, l.config.greeting(Token{}))
		testutil.Check(t, err)
		testutil.OrPanic(s.Write(message{kind: kindCall}.appendTo(nil)))
		conn := <-accepted
		testutil.OrPanic(s.Write(input))
		testutil.WantError(t, ended(t, conn), fault.ErrUnreachable, why)
		s.Close()
	}
}

func TestAnswerOutrunsClose(t *testing.T) {
	delivered := make(chan struct{})
	l := listen(t, Config{Handler: func(_ context.Context, _ *Conn, _ byte, request []byte) ([]byte, error) {
		close(delivered)
		time.Sleep(10 * time.Millisecond)
		return request, nil
	}})
	conn := dial(t, l, Config{})
	go func() {
		<-delivered
		l.Close()
	}()
	wantEcho(t, conn, []byte("last words"))
	testutil.WantError(t, ended(t, conn), fault.ErrUnreachable, "closed")
}

func FuzzGreeting(f *testing.F) {
	var greeted, refused bytes.Buffer
	_ = writeGreeting(&greeted, Config{Hello: Hello{Name: "agent", Cleartext: true}, Silence: time.Second}.greeting(Token{1}))
	_ = writeRefusal(&refused, fault.ErrDenied)
	for _, seed := range []string{greeted.String(), greeted.String()[:30], refused.String(), "TLPH\x01\x00\x00\xff\xff", "TLPH\x01\x00\x00\x01\x00x"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		g, err := readGreeting(bytes.NewReader(input))
		if err != nil {
			return
		}
		var again bytes.Buffer
		if err := writeGreeting(&again, g); err != nil || testutil.OrPanic(readGreeting(&again)) != g || len(g.name) > maxNameBytes || g.Silence <= 0 {
			t.Errorf("accepted %+v", g)
		}
	})
}

func FuzzMessage(f *testing.F) {
	f.Add(message{kindCall, 3, maxCalls - 1, []byte("body")}.appendTo(nil))
	f.Add(message{kind: kindAnswer, number: maxCalls}.appendTo(nil))
	f.Add([]byte("\x01\x00\x00\x00\xff\xff\xff\xff"))
	f.Fuzz(func(t *testing.T, input []byte) {
		m, err := readMessage(bytes.NewReader(input))
		if err == nil && (!bytes.HasPrefix(input, m.appendTo(nil)) || m.number >= maxCalls) {
			t.Errorf("accepted %+v", m)
		}
	})
}
