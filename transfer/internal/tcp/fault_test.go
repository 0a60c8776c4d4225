package tcp

import (
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// endingIn returns memory whose last page has only that protection.
func (s *side) endingIn(t *testing.T, size, protection int) *memory.Area {
	b := testutil.OrPanic(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON))
	testutil.Check(t, unix.Mprotect(b[size-os.Getpagesize():], protection))
	area := s.host(b)
	t.Cleanup(func() {
		receive(t, area.End())
		_ = unix.Munmap(b)
	})
	return area
}

func TestReadOnlyDestinationFailsOnlyItsRequest(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		s := newSide(t, 1, cleartext)
		l := s.connect(t, s.listen(t))
		for _, size := range []int{os.Getpagesize(), 128 * kib, 3 * mib} {
			good, bad := s.host(random(size)), s.endingIn(t, size, unix.PROT_READ)
			testutil.WantError(t, receive(t, start(t.Context(), l, transport.Put, whole(good, bad))), fault.ErrInvalid, "read-only")
			testutil.WantError(t, receive(t, start(t.Context(), l, transport.Get, whole(bad, good))), fault.ErrInvalid, "read-only")
			checkMove(t, l, transport.Get, whole(good, bad), []*memory.Area{bad})
		}
	})
}

func TestUnreadableSourceFailsOnlyItsRequest(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		s := newSide(t, 1, cleartext)
		l := s.connect(t, s.listen(t))
		for _, size := range []int{os.Getpagesize(), 128 * kib, 3 * mib} {
			good, other, bad := s.host(random(size)), s.host(random(size+1)), s.endingIn(t, size, unix.PROT_NONE)
			testutil.WantError(t, receive(t, start(t.Context(), l, transport.Put, whole(bad, good))), fault.ErrInvalid, "unmapped")
			testutil.WantError(t, receive(t, start(t.Context(), l, transport.Get, whole(good, bad))), fault.ErrInvalid, "unmapped")
			checkMove(t, l, transport.Get, whole(good, other), []*memory.Area{other})
		}
	})
}

func TestSourceThatVanishesWhileItsFrameIsStalled(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		r := newStallRig(t, 1, cleartext)
		r.initiator.patience = 300 * time.Millisecond
		local := r.initiator.endingIn(t, stallBytes, unix.PROT_READ)
		stalled := r.Up.StallAfter(100 * kib)
		done := start(t.Context(), r.link, transport.Put, whole(local, r.target.host(make([]byte, stallBytes))))
		receive(t, stalled)
		time.Sleep(r.initiator.patience / 3) // for the sender to fill the sockets
		testutil.Check(t, unix.Mprotect(local.Bytes, unix.PROT_NONE))
		time.Sleep(r.initiator.patience)
		r.Up.Resume()
		testutil.WantError(t, receive(t, done), fault.ErrInvalid, "unmapped")
	})
}

// TLS reads ahead if what follows a record looks like an alert, and so can report a stall along with a frame's last byte.
func TestAStrayByteAfterAFramesLastRecord(t *testing.T) {
	const alert = 21
	s := newSide(t, 1, false)
	region := s.host(make([]byte, recordBytes))
	w := testutil.OrPanic(s.newWire(t.Context(), testutil.OrPanic(s.connect(t, s.listen(t)).peer.OpenStream(t.Context()))))
	defer w.stream.Close()
	defer w.close()
	var sent []byte
	for _, record := range [][]byte{piece{region.ID, 0, recordBytes}.appendTo(head{opPut, 1, recordBytes}.appendTo(nil)), filled('p', recordBytes)} {
		sealed, _, err := w.out.sealer.seal([][]byte{record})
		sent = append(sent, testutil.OrPanic(sealed, err)...)
	}
	testutil.Check(t, w.out.drain(&[][]byte{append(sent, alert)}, forever))
	if reply, err := w.in.head(); err != nil || reply.op != opDone {
		t.Fatalf("got %+v and %v", reply, err)
	}
	wantOnly(t, region, 'p')
}
