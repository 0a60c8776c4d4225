package tcp

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func putAndAdd(t *testing.T, l *link, list *transport.List, sums ...transport.Sum) error {
	t.Helper()
	done := make(chan error, 1)
	if !l.PutAndAdd(t.Context(), list, sums, func(err error) { done <- err }) {
		t.Fatalf("%d bytes and %d sums were not joined", list.Bytes, len(sums))
	}
	return receive(t, done)
}

// The sum is to the put's own last word, so the result shows which came first.
func TestSumsFollowTheirPut(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		initiator, target := newSide(t, 2, cleartext), newSide(t, 2, cleartext)
		initiator.maxStripeBytes = 4 * kib
		l := initiator.connect(t, target.listen(t))
		for _, kind := range []memory.Kind{memory.Host, memory.File} {
			for _, size := range []int{wordBytes, smallPayloadBytes, expressBytes - kib, transport.JoinedBytes} {
				want, region := random(size), target.host(make([]byte, size))
				sum := transport.Sum{Remote: &remote{id: region.ID}, Offset: int64(size - wordBytes), Delta: 1<<40 | 3}
				err := putAndAdd(t, l, whole(initiator.area(t, kind, want), region), sum, sum)
				last := want[sum.Offset:]
				if binary.NativeEndian.PutUint64(last, binary.NativeEndian.Uint64(last)+2*sum.Delta); err != nil || !bytes.Equal(region.Bytes, want) {
					t.Errorf("%d bytes from %v: got %v, and a last word of %x for %x", size, kind, err, region.Bytes[sum.Offset:], last)
				}
			}
		}
	})
}

func TestOnlyWhatFitsAFrameIsJoined(t *testing.T) {
	s := newSide(t, 2, true)
	l, local, region := s.connect(t, s.listen(t)), s.host(make([]byte, mib)), s.host(make([]byte, mib))
	pieces := func(count int, size int64) *transport.List {
		return listOf(local, region.ID, slices.Repeat([]transport.Piece{{RemoteOffset: wordBytes, Size: size}}, count)...)
	}
	sums := slices.Repeat([]transport.Sum{{Remote: &remote{id: region.ID}, Delta: 1}}, memory.MaxSums+1)
	for list, count := range map[*transport.List]int{pieces(1, transport.JoinedBytes+1): 1, pieces(maxFramePieces, 1): 1, pieces(1, 1): len(sums)} {
		if l.PutAndAdd(t.Context(), list, sums[:count], func(error) {}) {
			t.Errorf("%d bytes in %d pieces were joined with %d sums", list.Bytes, len(list.Pieces), count)
		}
	}
	err := putAndAdd(t, l, pieces(maxFramePieces-memory.MaxSums, 1), sums[:memory.MaxSums]...)
	if got := binary.NativeEndian.Uint64(region.Bytes); err != nil || got != memory.MaxSums {
		t.Errorf("a full frame ended with %v and a sum of %d", err, got)
	}
}

func TestNothingIsAddedAfterAFailure(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		initiator, target := newSide(t, 1, cleartext), newSide(t, 1, cleartext)
		l := initiator.connect(t, target.listen(t))
		local, open, word := initiator.host(filled('p', 64)), target.host(make([]byte, 64)), target.host(make([]byte, wordBytes))
		only := func(access memory.Access) *memory.Area { return target.register(memory.Host, access, 64, open.Backing) }
		shrunk := func(s *side) *memory.Area {
			file := s.area(t, memory.File, open.Bytes)
			testutil.Check(t, file.File.Truncate(0))
			return file
		}
		good := transport.Sum{Remote: &remote{id: word.ID}, Delta: 1}
		for _, c := range []struct {
			put  *transport.List
			sum  transport.Sum
			want error
			text string
		}{
			{whole(local, only(memory.Read)), good, fault.ErrDenied, "writing"},
			{whole(local, word), good, fault.ErrInvalid, "outside"},
			{whole(local, shrunk(target)), good, fault.ErrInvalid, ""},
			{whole(shrunk(initiator), open), good, fault.ErrInvalid, ""},
			{whole(local, open), transport.Sum{Remote: &remote{id: 999}}, fault.ErrStale, "no such region"},
			{whole(local, open), transport.Sum{Remote: &remote{id: only(memory.Write).ID}}, fault.ErrDenied, "reading"},
			{whole(local, open), transport.Sum{Remote: &remote{id: open.ID}, Offset: 4}, fault.ErrInvalid, "multiple of 8"},
			{whole(local, open), transport.Sum{Remote: &remote{id: shrunk(target).ID}}, fault.ErrInvalid, "a file"},
		} {
			testutil.WantError(t, putAndAdd(t, l, c.put, good, c.sum), c.want, c.text)
		}
		wantOnly(t, open, 0)
		wantOnly(t, word, 0)
		if err := putAndAdd(t, l, whole(local, open), good); err != nil || binary.NativeEndian.Uint64(word.Bytes) != 1 {
			t.Errorf("after the refusals, got %v and the word %x", err, word.Bytes)
		}
	})
}

// A key does not say where a region begins, so only the target can know.
func TestAWordThatIsNotAlignedInMemoryIsRefusedBeforeAnyByteLands(t *testing.T) {
	s := newSide(t, 1, true)
	l, local := s.connect(t, s.listen(t)), s.host(filled('p', 64))
	open, skewed := s.host(make([]byte, 64)), s.host(make([]byte, 64)[4:])
	good, bad := transport.Sum{Remote: &remote{id: open.ID}, Delta: 1}, transport.Sum{Remote: &remote{id: skewed.ID}, Delta: 1}
	testutil.WantError(t, putAndAdd(t, l, whole(local, open), good, bad), fault.ErrInvalid, "not aligned in memory")
	wantOnly(t, open, 0)
	wantOnly(t, skewed, 0)
}

func TestAFrameThatStallsAddsNothingAndHoldsNothing(t *testing.T) {
	const size, before = 32 * kib, headBytes + 2 + 2*pieceBytes
	for _, kind := range []memory.Kind{memory.Host, memory.File} {
		for _, sent := range []int{size / 2, size, size + wordBytes - 1} {
			for _, deregister := range []bool{false, true} {
				r := newStallRig(t, 1, true)
				local, region := r.initiator.host(filled('p', size)), r.target.area(t, kind, make([]byte, size))
				stalled, done := r.Up.StallAfter(before+sent), make(chan error, 1)
				r.link.PutAndAdd(t.Context(), whole(local, region), []transport.Sum{{Remote: &remote{id: r.word.ID}, Delta: 1}}, func(err error) { done <- err })
				receive(t, stalled)
				time.Sleep(2 * r.target.patience)
				if wantOnly(t, r.word, 0); deregister {
					receive(t, r.word.End())
				}
				r.Up.Resume()
				if err := receive(t, done); deregister {
					testutil.WantError(t, err, fault.ErrStale, "")
					wantOnly(t, r.word, 0)
				} else if wantOnly(t, region, 'p'); err != nil || r.add(t, 0) != 1 {
					t.Errorf("after a stall at byte %d into %v, got %v and the word %x", sent, kind, err, r.word.Bytes)
				}
			}
		}
	}
}
