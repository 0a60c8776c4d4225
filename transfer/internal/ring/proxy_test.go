package ring

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/internal/gpu/host"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func TestOverlappingPutsResolveToTheLastWriterOfEachByte(t *testing.T) {
	const size = 64
	type source struct {
		area   uint32
		offset int64
	}
	paint := func(pieces []transport.Piece) (bytes [2][size]source, twice bool) {
		for _, p := range pieces {
			for i := range p.Size {
				b := &bytes[p.Remote][p.RemoteOffset+i]
				twice, *b = twice || *b != source{}, source{p.Local, p.LocalOffset + i}
			}
		}
		return bytes, twice
	}
	random, o := rand.New(rand.NewPCG(1, 2)), overlay{}
	for range 5000 {
		var pieces []transport.Piece
		for range random.IntN(12) {
			offset := random.Int64N(size)
			pieces = append(pieces, transport.Piece{
				Local: 1 + random.Uint32N(2), Remote: random.Uint32N(2), LocalOffset: random.Int64N(size), RemoteOffset: offset, Size: 1 + random.Int64N(min(size-offset, 20)),
			})
		}
		want, _ := paint(pieces)
		resolved := o.resolve(slices.Clone(pieces))
		if got, twice := paint(resolved); got != want || twice || slices.ContainsFunc(resolved, func(p transport.Piece) bool { return p.Size < 1 }) {
			t.Fatalf("%v became %v", pieces, resolved)
		}
	}
}

// A recorder is a carrier whose operations end when the test says so.
type recorder chan operation

type operation struct {
	text string
	done func(error)
}

func (r recorder) Move(_ context.Context, direction transport.Direction, pieces []transport.Piece, done func(error)) {
	r <- operation{fmt.Sprintf("move %d of %d pieces", direction, len(pieces)), done}
}

func (r recorder) Add(_ context.Context, signals []Signal, done func(error)) {
	r <- operation{describe(signals), done}
}

// PutAndAdd takes exactly joinedPieces.
func (r recorder) PutAndAdd(_ context.Context, pieces []transport.Piece, signals []Signal, done func(error)) bool {
	if len(pieces) == joinedPieces {
		r <- operation{"put and " + describe(signals), done}
	}
	return len(pieces) == joinedPieces
}

const joinedPieces = 2

func describe(signals []Signal) string {
	var sums []string
	for _, s := range signals {
		sums = append(sums, fmt.Sprintf("%d at %d", s.Delta, s.Offset))
	}
	return "add " + strings.Join(sums, ", ")
}

func (r recorder) expect(t *testing.T, want string) (done func(error)) {
	t.Helper()
	got := <-r
	if got.text != want {
		t.Fatalf("got %q, want %q", got.text, want)
	}
	return got.done
}

func open(t testing.TB, spec Spec) *Handle {
	h := testutil.Must(Open(t.Context(), spec))(t)
	t.Cleanup(func() { testutil.Check(t, h.Close(Closed)) })
	return h
}

// openProxied returns a handle with two channels, whose proxy waits for serve. ctx ends when that fails.
func openProxied(t testing.TB) (ctx context.Context, h *Handle, serve func() recorder) {
	entry := Entry{Piece: transport.Piece{Size: 1 << 20}, Access: memory.Read | memory.Write}
	spec := Spec{Can: host.Driver.Can, Pairs: []Entry{entry}, Inline: []Entry{entry}, Channels: 2, RingCommands: 256}
	ctx, fail := context.WithCancelCause(t.Context())
	h = open(t, spec)
	return ctx, h, func() recorder {
		carrier := make(recorder, 16)
		h.Serve(ctx, Proxy{Carrier: carrier, Values: make([]byte, spec.ValuesBytes()), Timeout: 1 << 40, Fail: fail})
		return carrier
	}
}

func TestABatchIsOneListAndThenItsSums(t *testing.T) {
	_, h, serve := openProxied(t)
	c, other := Channel{h.Value, 0}, Channel{h.Value, 1}
	for i := range int64(100) {
		c.MovePart(true, 0, 128*i, 64)
		c.Signal(0, 8*(i%2), 3)
	}
	carrier := serve()
	landed := carrier.expect(t, "move 0 of 100 pieces")
	other.Signal(0, 64, 1)
	carrier.expect(t, "add 1 at 64")(nil)
	if other.Flush(nil) != OK || c.Poll() != Pending || len(carrier) > 0 {
		t.Error("a channel has waited for another's data, or has not waited for its own")
	}
	landed(nil)
	carrier.expect(t, "add 150 at 0, 150 at 8")(nil)
	if !h.Flush(nil) || c.Poll() != OK {
		t.Error("the channel is not complete")
	}
}

func TestSignalsJoinShortPutsButWaitForGets(t *testing.T) {
	for _, gets := range []bool{false, true} {
		_, h, serve := openProxied(t)
		c := Channel{Handle: h.Value}
		for i := range int64(joinedPieces) {
			c.MovePart(true, 0, 128*i, 64)
		}
		if gets {
			c.MovePart(false, 0, 1024, 64)
		}
		c.Signal(0, 8, 1)
		carrier, last := serve(), "put and add 1 at 8"
		if gets {
			carrier.expect(t, "move 0 of 2 pieces")(nil)
			carrier.expect(t, "move 1 of 1 pieces")(nil)
			last = "add 1 at 8"
		}
		added := carrier.expect(t, last)
		before := c.Poll()
		if added(nil); before != Pending || !h.Flush(nil) || len(carrier) > 0 {
			t.Errorf("the channel had status %d before its signal, and %d operations after it", before, len(carrier))
		}
	}
}

// Threads that share a channel fill their places in any order.
func TestFlushWaitsForACallBehindAnUnfinishedOne(t *testing.T) {
	_, h, serve := openProxied(t)
	carrier, c := serve(), Channel{Handle: h.Value}
	head, q := call{c, c.slot()}.ring()
	slow := head.tickets.Add(1) - 1
	c.Signal(0, 0, 1)
	stopped := make(chan struct{})
	if close(stopped); h.Flush(stopped) {
		t.Error("a call that has returned is still in the ring, and the channel counts as flushed")
	}
	q.write(slow, command{op: opAdd, bytes: wordBytes, amount: 2})
	carrier.expect(t, "add 3 at 0")(nil)
	if !h.Flush(nil) {
		t.Error("the channel is not complete")
	}
}

func TestNoSignalFollowsAFailedPut(t *testing.T) {
	ctx, h, serve := openProxied(t)
	Channel{Handle: h.Value}.MovePart(true, 0, 0, 64)
	Channel{Handle: h.Value}.Signal(0, 0, 1)
	carrier := serve()
	carrier.expect(t, "move 0 of 1 pieces")(fault.ErrStale)
	if h.workers.Wait(); !errors.Is(context.Cause(ctx), fault.ErrStale) || len(carrier) > 0 {
		t.Errorf("the proxy ended with %v, after %d more operations", context.Cause(ctx), len(carrier))
	}
}

func TestSmallPutsTravelInTheRing(t *testing.T) {
	const puts = pocketCount + 2
	for size, carried := range map[int]int{crumbBytes: puts, crumbBytes + 1: pocketCount, pocketBytes: pocketCount, pocketBytes + 1: 0} {
		source := devicetest.SharedMemory(t, size)
		entry := Entry{Piece: transport.Piece{Local: 1, Size: int64(size)}, Local: uintptr(unsafe.Pointer(&source[0])), Access: memory.Write}
		spec := Spec{Can: host.Driver.Can, Pairs: []Entry{entry}, Channels: 1, RingCommands: 16}
		h := open(t, spec)
		var want []byte
		for i := range puts {
			source[size-1] = byte(i)
			Channel{Handle: h.Value}.MoveList(true, []int{0})
			want = append(want, source...)
		}
		b := &batch{handle: h, values: make([]byte, 0, spec.ValuesBytes())}
		if _, err := b.fill(h.channels[0].queue, 0); err != nil || !slices.Equal(b.values, want[:carried*size]) {
			t.Errorf("puts of %d bytes: got %d bytes and %v, want the first %d as they were", size, len(b.values), err, carried)
		}
	}
}

func TestTheProxyRefusesADamagedRing(t *testing.T) {
	for _, c := range []command{
		{}, {op: opAdd + 1}, {op: opPut, index: 1}, {op: opGet, offset: 1, amount: 1 << 20}, {op: opAdd, bytes: 4, offset: 1<<20 - 4},
		{op: opPutPocket, bytes: 1, amount: pocketBytes},
	} {
		ctx, h, serve := openProxied(t)
		h.channels[0].write(0, c)
		carrier := serve()
		if h.workers.Wait(); !errors.Is(context.Cause(ctx), fault.ErrInvalid) || len(carrier) > 0 {
			t.Errorf("%+v: the proxy ended with %v, after %d operations", c, context.Cause(ctx), len(carrier))
		}
	}
}

// A GPU rings no bell, so the command has to be found by the watcher.
func TestAnIdleProxySleepsAndFindsTheNextCommand(t *testing.T) {
	_, h, serve := openProxied(t)
	carrier := serve()
	waitUntil(nil, func() bool {
		idle.Lock()
		defer idle.Unlock()
		return len(idle.channels) == len(h.channels)
	})
	h.channels[1].write(0, command{op: opAdd, bytes: wordBytes, amount: 1<<63 | 5})
	carrier.expect(t, "add 9223372036854775813 at 0")(nil)
}

func TestCloseWaitsForACallThatIsInside(t *testing.T) {
	h, err := Open(t.Context(), Spec{Can: host.Driver.Can, Channels: 1})
	testutil.Check(t, err)
	c, vacant := Channel{Handle: h.Value}, len(h.home.vacant)
	var closing sync.WaitGroup
	c.inside(func(call) Status {
		closing.Go(func() { err = h.Close(Cancelled) })
		waitUntil(nil, func() bool { return c.Poll() == Cancelled })
		if nap(maxNap * napShare); len(h.home.vacant) != vacant {
			t.Error("the handle was freed under a call")
		}
		return OK
	})
	if closing.Wait(); err != nil || len(h.home.vacant) != vacant+1 {
		t.Errorf("Close returned %v, and freed %d slots", err, len(h.home.vacant)-vacant)
	}
}

// The figure is taken once the naps have their full length.
func BenchmarkAnIdleProxy(b *testing.B) {
	_, _, serve := openProxied(b)
	serve()
	time.Sleep(idleNapShare * maxNap)
	used := func() time.Duration {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // fails only on a bad argument
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := used()
	for b.Loop() {
		time.Sleep(100 * time.Millisecond)
	}
	b.ReportMetric(100*float64(used()-before)/float64(b.Elapsed()), "%core")
}
