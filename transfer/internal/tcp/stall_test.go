package tcp

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A stallRig is two sides with a relay between them, and a word at the target.
type stallRig struct {
	*testutil.Relay
	initiator, target *side
	link              *link
	word              *memory.Area
}

// stallBytes is more than the sockets on the way can swallow, so that a sender stalls in mid-frame too.
const stallBytes = 12 * mib

func newStallRig(t *testing.T, streams int, cleartext bool, tune ...func(target *side)) *stallRig {
	r := &stallRig{initiator: newSide(t, streams, cleartext), target: newSide(t, streams, cleartext)}
	r.initiator.windowBytes = 2 * stallBytes
	for _, change := range tune {
		change(r.target)
	}
	r.Relay = testutil.NewRelay(t, r.target.listen(t))
	r.link, r.word = r.initiator.connect(t, r.Address), r.target.host(make([]byte, 8))
	r.add(t, 0)
	return r
}

func (r *stallRig) add(t *testing.T, value uint64) uint64 {
	t.Helper()
	old, err := update(t, r.link, r.word.ID, 0, memory.Atomic{Value: value})
	testutil.Check(t, err)
	return old
}

func (r *stallRig) carrying(direction transport.Direction) *testutil.Valve {
	if direction == transport.Put {
		return &r.Up
	}
	return &r.Down
}

func filled(value byte, size int) []byte { return bytes.Repeat([]byte{value}, size) }

func fill(area *memory.Area, value byte) {
	if area.File != nil {
		testutil.OrPanic(area.File.WriteAt(filled(value, int(area.Size)), 0))
	}
	copy(area.Bytes, filled(value, len(area.Bytes)))
}

func wantOnly(t *testing.T, area *memory.Area, values ...byte) {
	t.Helper()
	others, content := int(area.Size), contents(area)
	for _, value := range values {
		others -= bytes.Count(content, []byte{value})
	}
	if others != 0 {
		t.Errorf("%d bytes are none of %q", others, values)
	}
}

// midFrame stalls a request in its first frame, and has interrupt take one side's area away. Whoever
// then owns that area fills it with 'x', which must neither be overwritten nor reach the other side.
func midFrame(t *testing.T, want error, interrupt func(t *testing.T, cancel func(), done <-chan error, local, remote *memory.Area) *memory.Area) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		for _, kind := range []memory.Kind{memory.Host, memory.File} {
			for direction, name := range map[transport.Direction]string{transport.Put: "put", transport.Get: "get"} {
				t.Run(fmt.Sprint(name, " ", kind), func(t *testing.T) {
					t.Parallel()
					r := newStallRig(t, 1, cleartext)
					local, remote := r.initiator.area(t, kind, filled('l', stallBytes)), r.target.area(t, kind, filled('r', stallBytes))
					ctx, cancel := context.WithCancel(t.Context())
					defer cancel()
					stalled := r.carrying(direction).StallAfter(100 * kib)
					done := start(ctx, r.link, direction, whole(local, remote))
					bystander := r.target.host(make([]byte, 100*kib))
					other := start(t.Context(), r.link, transport.Put, whole(r.initiator.host(filled('b', 100*kib)), bystander))
					receive(t, stalled)
					time.Sleep(150 * time.Millisecond) // for the sender to fill the sockets

					result := make(chan error, 1)
					ended := make(chan error)
					go func() {
						result <- <-done
						close(ended)
					}()
					taken := interrupt(t, cancel, ended, local, remote)
					fill(taken, 'x')
					r.carrying(direction).Resume()
					testutil.WantError(t, receive(t, result), want, "")
					testutil.Check(t, receive(t, other))
					r.add(t, 0)
					wantOnly(t, bystander, 'b')
					wantOnly(t, taken, 'x')
					wantOnly(t, map[bool]*memory.Area{true: remote, false: local}[taken == local], 'l', 'r')
				})
			}
		}
	})
}

func TestCancelInMidFrame(t *testing.T) {
	midFrame(t, context.Canceled, func(t *testing.T, cancel func(), done <-chan error, local, _ *memory.Area) *memory.Area {
		cancel()
		_ = receive(t, done)
		return local
	})
}

func TestDeregisterInMidFrame(t *testing.T) {
	midFrame(t, fault.ErrStale, func(t *testing.T, _ func(), _ <-chan error, _, remote *memory.Area) *memory.Area {
		receive(t, remote.End())
		return remote
	})
}

func TestCancelledPutCannotOverwriteALaterOne(t *testing.T) {
	r := newStallRig(t, 2, true)
	region := r.target.host(make([]byte, mib))
	first, second := r.initiator.host(filled('1', mib)), r.initiator.host(filled('2', 8))
	last := transport.Piece{RemoteOffset: mib - 8, Size: 8}
	move(t, r.link, transport.Get, whole(r.initiator.host(make([]byte, mib)), region)) // opens the bulk stream

	ctx, cancel := context.WithCancel(t.Context())
	stalled := r.Up.StallAfter(kib)
	done := start(ctx, r.link, transport.Put, whole(first, region))
	receive(t, stalled)
	cancel()
	testutil.WantError(t, receive(t, done), context.Canceled, "")
	done = start(t.Context(), r.link, transport.Put, listOf(second, region.ID, last))
	r.Up.Resume()
	testutil.Check(t, receive(t, done))
	move(t, r.link, transport.Get, whole(first, region)) // follows the cancelled frame on its stream
	if got := first.Bytes[mib-9:]; string(got) != "122222222" {
		t.Errorf("the region ends with %q", got)
	}
}

func TestUnansweredAtomicEndsTheConnectionAndIsNotRepeated(t *testing.T) {
	r := newStallRig(t, 2, true)
	r.initiator.orphanTime = 10 * time.Millisecond
	ctx, cancel := context.WithCancel(t.Context())
	stalled, done := r.Down.StallAfter(0), make(chan error, 1)
	r.link.Atomic(ctx, &remote{id: r.word.ID}, 0, memory.Atomic{Value: 1}, func(_ uint64, err error) { done <- err })
	receive(t, stalled)
	cancel()
	testutil.WantError(t, receive(t, done), context.Canceled, "")
	_, err := update(t, r.link, r.word.ID, 0, memory.Atomic{Value: 1})
	testutil.WantError(t, err, fault.ErrUnreachable, "has not answered")
	r.Down.Resume()
	r.link = r.initiator.connect(t, r.Address)
	if sum := r.add(t, 0); sum != 1 {
		t.Errorf("the word holds %d", sum)
	}
}

func TestStalledPeersGiveStagesBack(t *testing.T) {
	for _, direction := range []transport.Direction{transport.Put, transport.Get} {
		// The last stage has to come back without the usual wait.
		r := newStallRig(t, 1, true, func(target *side) { target.patience = time.Hour })
		file := r.target.area(t, memory.File, filled('f', stallBytes))
		hoardStages(t, r.target, file)
		stalled := r.carrying(direction).StallAfter(100 * kib)
		start(t.Context(), r.link, direction, whole(r.initiator.host(filled('f', stallBytes)), file))
		receive(t, stalled)

		healthy := r.initiator.connect(t, r.target.listen(t))
		local := r.initiator.host(make([]byte, stallBytes))
		move(t, healthy, transport.Get, whole(local, file))
		wantOnly(t, local, 'f')
	}
}

// hoardStages leaves the side with one stage.
func hoardStages(t *testing.T, s *side, suiting *memory.Area) {
	defer testutil.OrPanic(s.env.Engine.Stage(t.Context(), suiting)).Release()
	for {
		ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
		stage, err := s.env.Engine.Stage(ctx, suiting)
		if cancel(); err != nil {
			return
		}
		t.Cleanup(stage.Release)
	}
}

func TestOneStageServesBothDirectionsOfBothSides(t *testing.T) {
	const size = 6 * mib
	s := newSide(t, 4, true)
	l, source := s.connect(t, s.listen(t)), s.area(t, memory.File, filled('s', size))
	put, got := s.area(t, memory.File, make([]byte, size)), s.area(t, memory.File, make([]byte, size))
	hoardStages(t, s, source)
	done := start(t.Context(), l, transport.Put, whole(source, put))
	move(t, l, transport.Get, whole(got, source))
	testutil.Check(t, receive(t, done))
	wantOnly(t, put, 's')
	wantOnly(t, got, 's')
}

func TestSmallRequestsPassBlockedBulk(t *testing.T) {
	r := newStallRig(t, 2, true)
	file := r.target.area(t, memory.File, filled('f', stallBytes))
	hoardStages(t, r.target, file)
	last := testutil.OrPanic(r.target.env.Engine.Stage(t.Context(), file))
	done := start(t.Context(), r.link, transport.Get, whole(r.initiator.host(make([]byte, stallBytes)), file))
	r.add(t, 1)
	move(t, r.link, transport.Get, whole(r.initiator.host(make([]byte, 8)), r.word))
	last.Release()
	testutil.Check(t, receive(t, done))
}

func TestLostConnectionFailsEveryWaitingRequest(t *testing.T) {
	r := newStallRig(t, 3, false)
	r.initiator.windowBytes, r.initiator.maxRequests = mib, 20
	local, region := r.initiator.host(make([]byte, mib)), r.target.host(make([]byte, mib))
	r.Up.StallAfter(0)
	var results []<-chan error
	for i := range r.initiator.maxRequests {
		results = append(results, start(context.Background(), r.link, transport.Put, listOf(local, region.ID, transport.Piece{Size: 1 << i})))
	}
	testutil.WantError(t, receive(t, start(t.Context(), r.link, transport.Put, whole(local, region))), fault.ErrLimit, "20 requests")
	r.link.peer.Break(fault.ErrUnreachable)
	for _, done := range append(results, start(t.Context(), r.link, transport.Put, whole(local, region))) {
		if receive(t, done) == nil {
			t.Error("a request succeeded")
		}
	}
}

func TestPutOfALostConnectionCannotOverwriteTheNextOnes(t *testing.T) {
	initiator, target := newSide(t, 1, true), newSide(t, 1, true)
	served := make(chan struct{}, 2)
	target.config.Stream = func(conn *control.Conn, stream net.Conn) {
		target.Serve(conn, stream)
		served <- struct{}{}
	}
	address, region := target.listen(t), target.host(make([]byte, 8))
	relay := testutil.NewRelay(t, address)
	lost := initiator.connect(t, relay.Address)
	move(t, lost, transport.Put, whole(initiator.host(filled('0', 8)), region))
	stalled := relay.Up.StallAfter(0)
	done := start(t.Context(), lost, transport.Put, whole(initiator.host(filled('1', 8)), region))
	receive(t, stalled)
	// The target must not hear that the connection has ended, so the initiator only stops using it.
	lost.Close()
	testutil.WantError(t, receive(t, done), fault.ErrClosed, "")

	initiator.config.Replaces = lost.peer.(*control.Conn).Token()
	move(t, initiator.connect(t, address), transport.Put, whole(initiator.host(filled('2', 8)), region))
	relay.Up.Resume()
	receive(t, served)
	wantOnly(t, region, '2')
}
