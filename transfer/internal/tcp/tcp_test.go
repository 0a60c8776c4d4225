package tcp

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

var _ interface {
	transport.Transport
	transport.Checked
} = (*Transport)(nil)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// scattered returns pieces that overlap on neither side, over the given areas of size bytes each.
func scattered(rng *rand.Rand, areas, size, longest int) (pieces []transport.Piece, total int64) {
	for at := int64(0); len(pieces) < 10000; {
		p := transport.Piece{Local: uint32(rng.IntN(areas)), Remote: uint32(rng.IntN(areas)), Size: 1 + rng.Int64N(int64(longest))}
		if p.LocalOffset = at + rng.Int64N(3); p.LocalOffset+p.Size > int64(size) {
			break
		}
		at, total = p.LocalOffset+p.Size, total+p.Size
		p.RemoteOffset = int64(size) - at
		pieces = append(pieces, p)
	}
	rng.Shuffle(len(pieces), func(i, j int) { pieces[i], pieces[j] = pieces[j], pieces[i] })
	return pieces, total
}

func TestListsMoveExactlyTheirBytes(t *testing.T) {
	const size = 2 * mib
	host, mixed := []memory.Kind{memory.Host, memory.Host}, []memory.Kind{memory.Host, memory.File}
	tunings := map[string]func(*tuning){
		"parking":   func(c *tuning) { c.spinners, c.nappers = 0, 0 },
		"polling":   func(c *tuning) { c.spinners, c.nappers = 2, 4 },
		"impatient": func(c *tuning) { c.patience, c.windowBytes = 0, 1 },
	}
	bothModes(t, func(t *testing.T, cleartext bool) {
		rng := rand.New(rand.NewPCG(1, 2))
		for name, tune := range tunings {
			for streams, kinds := range map[int][]memory.Kind{1: host, 3: mixed, 4: host} {
				t.Run(fmt.Sprint(name, streams), func(t *testing.T) {
					initiator, target := newSide(t, streams, cleartext), newSide(t, streams, cleartext)
					tune(&initiator.tuning)
					tune(&target.tuning)
					l := initiator.connect(t, target.listen(t))
					var list transport.List
					var remotes []*memory.Area
					for i, kind := range kinds {
						list.Locals = append(list.Locals, initiator.area(t, kind, random(size+i)))
						remotes = append(remotes, target.area(t, kind, random(size+i+2)))
						list.Remotes = append(list.Remotes, testutil.OrPanic(l.Attach(t.Context(), remotes[i].Description, nil)))
					}
					for _, longest := range []int{20, 8 * kib, size - 2} {
						for _, direction := range []transport.Direction{transport.Put, transport.Get} {
							list.Pieces, list.Bytes = scattered(rng, len(kinds), size, longest)
							checkMove(t, l, direction, &list, remotes)
						}
					}
				})
			}
		}
	})
}

func checkMove(t *testing.T, l *link, direction transport.Direction, list *transport.List, remotes []*memory.Area) {
	t.Helper()
	areas := slices.Concat(list.Locals, remotes)
	var want [][]byte
	for _, area := range areas {
		want = append(want, bytes.Clone(contents(area)))
	}
	for _, p := range list.Pieces {
		from, to := want[p.Local][p.LocalOffset:], want[len(list.Locals)+int(p.Remote)][p.RemoteOffset:]
		if direction == transport.Get {
			from, to = to, from
		}
		copy(to, from[:p.Size])
	}
	move(t, l, direction, list)
	for i, area := range areas {
		if !bytes.Equal(contents(area), want[i]) {
			t.Fatalf("area %d is wrong after direction %d of %d pieces", i, direction, len(list.Pieces))
		}
	}
}

func TestRefusedFrameLandsNothingAndSparesTheStream(t *testing.T) {
	bothModes(t, func(t *testing.T, cleartext bool) {
		const size = 40 * kib
		initiator, target := newSide(t, 1, cleartext), newSide(t, 1, cleartext)
		l := initiator.connect(t, target.listen(t))
		local, region := initiator.host(random(size)), make([]byte, size)
		open, gone := target.host(region), target.host(region)
		gone.End()
		only := func(access memory.Access) uint64 { return target.register(memory.Host, access, size, open.Backing).ID }
		cut := target.area(t, memory.File, region)
		testutil.Check(t, cut.File.Truncate(0))
		for _, c := range []struct {
			direction transport.Direction
			id        uint64
			offset    int64
			want      error
			text      string
		}{
			{transport.Put, open.ID, size - 7, fault.ErrInvalid, "outside a region of 40960"},
			{transport.Put, open.ID, math.MaxInt64 - 3, fault.ErrInvalid, "outside"},
			{transport.Get, open.ID, -8, fault.ErrInvalid, "offset -8"},
			{transport.Put, only(memory.Read), 0, fault.ErrDenied, "writing"},
			{transport.Get, only(memory.Write), 0, fault.ErrDenied, "reading"},
			{transport.Put, gone.ID, 0, fault.ErrStale, "deregistered"},
			{transport.Get, 999, 0, fault.ErrStale, "no such region"},
			{transport.Get, cut.ID, 0, fault.ErrInvalid, ""},
		} {
			list := listOf(local, open.ID, transport.Piece{Size: size - 8}, transport.Piece{Remote: 1, RemoteOffset: c.offset, Size: 8})
			list.Remotes = append(list.Remotes, &remote{id: c.id})
			testutil.WantError(t, receive(t, start(t.Context(), l, c.direction, list)), c.want, c.text)
		}
		_, err := update(t, l, only(memory.Read), 0, memory.Atomic{Value: 1})
		testutil.WantError(t, err, fault.ErrDenied, "writing")
		_, err = update(t, l, open.ID, 4, memory.Atomic{Value: 1})
		testutil.WantError(t, err, fault.ErrInvalid, "multiple of 8")
		if !bytes.Equal(region, make([]byte, size)) || !bytes.Equal(local.Bytes, random(size)) {
			t.Error("a refused frame changed memory")
		}
		checkMove(t, l, transport.Put, whole(local, open), []*memory.Area{open})
	})
}

func TestAtomicsHappenOnceEach(t *testing.T) {
	const workers, each = 8, 200
	initiator, target := newSide(t, 2, true), newSide(t, 2, true)
	l, word := initiator.connect(t, target.listen(t)), target.host(make([]byte, 16))
	var seen sync.Map
	var group sync.WaitGroup
	for range workers {
		group.Go(func() {
			for range each {
				if _, twice := seen.LoadOrStore(testutil.OrPanic(update(t, l, word.ID, 8, memory.Atomic{Value: 1})), true); twice {
					t.Error("two additions saw one value")
				}
			}
		})
	}
	group.Wait()
	for _, step := range []struct{ compare, want uint64 }{{1, workers * each}, {workers * each, workers * each}, {0, 7}} {
		if old := testutil.OrPanic(update(t, l, word.ID, 8, memory.Atomic{Swap: true, Compare: step.compare, Value: 7})); old != step.want {
			t.Errorf("comparing with %d found %d, want %d", step.compare, old, step.want)
		}
	}
}

func TestIdleStreamsParkAndWakeAgain(t *testing.T) {
	s := newSide(t, 3, true)
	s.spinners, s.nappers = 4, 6
	l, local, region := s.connect(t, s.listen(t)), s.host(random(mib)), s.host(make([]byte, mib))
	move(t, l, transport.Put, whole(local, region))
	for began, quiet := time.Now(), 0; quiet < 20; time.Sleep(time.Millisecond) {
		if quiet++; spinning.Load()+napping.Load() > 0 {
			quiet = 0
		}
		if time.Since(began) > soon {
			t.Fatal("idle streams keep threads")
		}
	}
	fill(region, 'n')
	move(t, l, transport.Get, whole(local, region))
	wantOnly(t, local, 'n')
}
