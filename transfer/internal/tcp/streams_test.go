package tcp

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A rationed peer opens so many streams. Further ones fail, or with hangs never get an answer.
type rationed struct {
	transport.Peer
	left  atomic.Int32
	hangs bool
}

func (p *rationed) OpenStream(ctx context.Context) (net.Conn, error) {
	if p.left.Add(-1) >= 0 {
		return p.Peer.OpenStream(ctx)
	}
	if p.hangs {
		<-ctx.Done()
	}
	return nil, fault.Errorf(fault.ErrLimit, "no more streams")
}

func TestALinkMakesDoWithTheStreamsThatOpen(t *testing.T) {
	for _, hangs := range []bool{false, true} {
		s := newSide(t, 4, true)
		l, local, region := s.connect(t, s.listen(t)), s.host(random(6*mib)), s.host(make([]byte, 6*mib))
		peer := &rationed{Peer: l.peer}
		l.peer = peer
		testutil.WantError(t, receive(t, start(t.Context(), l, transport.Put, whole(local, region))), fault.ErrLimit, "no more streams")

		peer.left.Store(1)
		if peer.hangs = hangs; hangs {
			l.sweep() // so that it tries for more again
		}
		checkMove(t, l, transport.Put, whole(local, region), []*memory.Area{region})
		if !hangs {
			checkMove(t, l, transport.Get, listOf(local, region.ID, transport.Piece{RemoteOffset: 9, Size: 8}), []*memory.Area{region})
		}
		if err := peer.Life().Err(); err != nil {
			t.Error("the connection has ended")
		}
	}
}

func TestOnlyAGPUsMemoryTakesTheFurtherStreams(t *testing.T) {
	s := newSide(t, 2, true)
	s.env.GPUStreams = 4
	l, local, region := s.connect(t, s.listen(t)), s.host(random(6*mib)), s.host(make([]byte, 6*mib))
	for _, onGPU := range []bool{false, true} {
		list := whole(local, region)
		list.Remotes[0].(*remote).onDevice = onGPU
		checkMove(t, l, transport.Put, list, []*memory.Area{region})
		l.mu.Lock()
		further := l.streams[2] != nil
		l.mu.Unlock()
		testutil.Equal(t, "a further stream", further, onGPU)
	}
}

func TestIdleStreamsCloseAndOpenAgain(t *testing.T) {
	for _, nappers := range []int32{0, 4} {
		s := newSide(t, 3, nappers == 0)
		s.idleTime, s.nappers = time.Millisecond, nappers
		var served atomic.Int32
		serve := s.config.Stream
		s.config.Stream = func(conn *control.Conn, stream net.Conn) {
			served.Add(1)
			defer served.Add(-1)
			serve(conn, stream)
		}
		l, local, region := s.connect(t, s.listen(t)), s.host(make([]byte, mib)), s.host(make([]byte, mib))
		for i := range 30 {
			copy(local.Bytes, random(mib-i))
			checkMove(t, l, transport.Put, listOf(local, region.ID, transport.Piece{Size: mib >> (i % 3 * 8)}), []*memory.Area{region})
			time.Sleep(time.Duration(i) * 100 * time.Microsecond)
		}
		for began := time.Now(); served.Load() > 0; time.Sleep(time.Millisecond) {
			if time.Since(began) > soon {
				t.Fatal("idle streams stay open")
			}
		}
		move(t, l, transport.Get, whole(local, region))
	}
}
