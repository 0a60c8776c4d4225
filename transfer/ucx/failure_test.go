package ucx

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

func wantAll(t *testing.T, what string, b []byte, value byte) {
	t.Helper()
	if wrong := len(b) - bytes.Count(b, []byte{value}); wrong > 0 {
		t.Fatalf("%s: %d of %d bytes are not %d", what, wrong, len(b), value)
	}
}

func TestNothingLandsAfterAGetHasFailed(t *testing.T) {
	r, target := withTargetProcess(t)
	fillWith(target.memory, 1)
	target.stop(t)
	wantToEndWith(t, r.get(soon(t), 0, regionBytes), context.DeadlineExceeded)
	target.resume(t)
	testutil.Check(t, r.get(t.Context(), 0, 8).Wait(t.Context()))
	time.Sleep(quietTime)
	wantAll(t, "the later get", r.local.Bytes()[:8], 1)
	wantAll(t, "the buffer that was handed back", r.local.Bytes()[8:], 0)
}

func TestNothingIsReadAfterAPutHasFailed(t *testing.T) {
	r, target := withTargetProcess(t)
	target.stop(t)
	wantToEndWith(t, r.put(soon(t), 0, regionBytes), context.DeadlineExceeded)
	fillWith(r.local.Bytes(), 1)
	target.resume(t)
	time.Sleep(quietTime)
	wantAll(t, "the target", target.memory, 0)
}

func TestBystandersOfACancelAreRedone(t *testing.T) {
	const size = 4 << 20
	r, target := withTargetProcess(t)
	fillWith(r.local.Bytes()[size:2*size], 1)
	fillWith(target.memory[2*size:3*size], 2)
	target.stop(t)
	put, get := r.put(t.Context(), size, size), r.get(t.Context(), 2*size, size)
	wantToEndWith(t, r.get(soon(t), 3*size, size), context.DeadlineExceeded)
	target.resume(t)
	testutil.Check(t, put.Wait(t.Context()))
	testutil.Check(t, get.Wait(t.Context()))
	wantAll(t, "the put", target.memory[size:2*size], 1)
	wantAll(t, "the get", r.local.Bytes()[2*size:3*size], 2)
}

func TestAKilledTargetCompletesNothing(t *testing.T) {
	r, target := withTargetProcess(t)
	target.stop(t)
	requests := []*transfer.Request{r.put(t.Context(), 0, 8), r.get(t.Context(), 8, 8), r.put(t.Context(), 0, regionBytes)}
	time.Sleep(50 * time.Millisecond)
	target.kill()
	for _, request := range requests {
		wantToEndWith(t, request, transfer.ErrUnreachable)
	}
}

func TestAnInitiatorOutlivesATargetKilledInMidStream(t *testing.T) {
	for _, size := range []int64{64, 1 << 20} {
		r, target := withTargetProcess(t)
		var streams sync.WaitGroup
		for _, post := range slices.Repeat([]func(context.Context, int64, int64) *transfer.Request{r.put, r.get}, 8) {
			streams.Go(func() {
				var err error
				for err == nil {
					err = post(t.Context(), 0, size).Wait(t.Context())
				}
				if !errors.Is(err, transfer.ErrUnreachable) {
					t.Errorf("got %v", err)
				}
			})
		}
		time.Sleep(30 * time.Millisecond)
		target.kill()
		streams.Wait()
	}
}

// Each stream puts to a range of its own and reads it back, while a canceller has sessions replaced under it.
func TestStreamsStayRightAcrossSessions(t *testing.T) {
	const streams, stride = 6, 8 << 20
	r, target := withTargetProcess(t)
	var over atomic.Bool
	var running sync.WaitGroup
	for i := range int64(streams) {
		running.Go(func() {
			offset, size := i*stride, int64(5)<<(4*i)
			mine := r.local.Bytes()[offset:][:size]
			for value := byte(1); !over.Load(); value = value%255 + 1 {
				fillWith(mine, value)
				err := r.put(t.Context(), offset, size).Wait(t.Context())
				clear(mine)
				if err = errors.Join(err, r.get(t.Context(), offset, size).Wait(t.Context())); err != nil || bytes.Count(mine, []byte{value}) != len(mine) {
					t.Errorf("%d bytes of %d did not come back: %v", size, value, err)
					return
				}
			}
		})
	}
	defer running.Wait()
	defer over.Store(true)
	for round := range 4 {
		time.Sleep(40 * time.Millisecond)
		target.stop(t)
		post := []func(context.Context, int64, int64) *transfer.Request{r.put, r.get}[round%2]
		wantToEndWith(t, post(soon(t), streams*stride, stride), context.DeadlineExceeded)
		target.resume(t)
	}
}

func startInitiator(t *testing.T, kind string, target *agent, region *transfer.Region) *process {
	t.Helper()
	return startProcess(t, fmt.Sprintf("%s %s %s", kind, testutil.Must(target.Address().MarshalText())(t), testutil.Must(region.Key().MarshalText())(t)))
}

// Without ignoreResets, UCX aborts this test.
func TestATargetOutlivesKilledInitiators(t *testing.T) {
	target := newAgent(t, transfer.Options{})
	region := target.region(t, 0)
	for _, kind := range []string{"get", "put", "small-gets", "small-puts", "packed-gets", "packed-puts"} {
		for round := range 3 {
			initiator := startInitiator(t, kind, target, region)
			time.Sleep(time.Duration(5+10*round) * time.Millisecond)
			initiator.kill()
		}
	}
	fillWith(region.Bytes()[regionBytes-8:], 1)
	r := newRig(t, newAgent(t, transfer.Options{}), target.Address(), region.Key())
	testutil.Check(t, r.get(t.Context(), regionBytes-8, 8).Wait(t.Context()))
	wantAll(t, "a later peer's get", r.local.Bytes()[regionBytes-8:], 1)
}

func TestAStoppedInitiatorCannotWriteAfterDeregistration(t *testing.T) {
	target := newAgent(t, transfer.Options{Silence: 3 * time.Second})
	memory := make([]byte, regionBytes)
	region := testutil.Must(target.RegisterBytes(memory, transfer.ReadWrite))(t)
	initiator := startInitiator(t, "put", target, region)
	time.Sleep(20 * time.Millisecond)
	initiator.stop(t)
	testutil.Check(t, region.Close(t.Context()))
	fillWith(memory, 1)
	initiator.resume(t)
	time.Sleep(quietTime)
	wantAll(t, "the deregistered memory", memory, 1)
}

// A stall is a target in this process whose worker stands still, while its control connection works.
type stall struct {
	*rig
	memory  []byte
	region  *transfer.Region
	release func()
}

func newStall(t *testing.T) *stall {
	t.Helper()
	target := newAgent(t, transfer.Options{})
	s := &stall{memory: make([]byte, regionBytes)}
	s.region = testutil.Must(target.RegisterBytes(s.memory, transfer.ReadWrite))(t)
	s.rig = newRig(t, newAgent(t, transfer.Options{}), target.Address(), s.region.Key())
	gate, stalled := make(chan struct{}), make(chan struct{})
	s.release = sync.OnceFunc(func() { close(gate) })
	t.Cleanup(s.release)
	target.node.target.mu.Lock()
	defer target.node.target.mu.Unlock()
	for _, server := range target.node.servers {
		server.post(func() {
			close(stalled)
			<-gate
		})
	}
	<-stalled
	return s
}

// leavePutBehind fails a put of ones, which then waits in the target's socket.
func (s *stall) leavePutBehind(t *testing.T) {
	t.Helper()
	fillWith(s.local.Bytes()[:4096], 1)
	wantToEndWith(t, s.put(soon(t), 0, 4096), context.DeadlineExceeded)
	time.AfterFunc(quietTime, s.release)
}

func TestAPutWaitsForItsBytesToArrive(t *testing.T) {
	s := newStall(t)
	fillWith(s.local.Bytes()[:8], 1)
	put := s.put(t.Context(), 0, 8)
	select {
	case <-put.Done():
		t.Fatal("the put ended before the target had read it")
	case <-time.After(quietTime):
	}
	s.release()
	testutil.Check(t, put.Wait(t.Context()))
	wantAll(t, "the target", s.memory[:8], 1)
}

func TestAFailedPutDoesNotOverwriteALaterOne(t *testing.T) {
	for _, connection := range []string{"the same", "another", "tcp"} {
		t.Run(connection, func(t *testing.T) {
			s := newStall(t)
			s.leavePutBehind(t)
			if path, other := map[string]transfer.Path{"another": transfer.UCX, "tcp": transfer.TCP}[connection]; other {
				s.Endpoint = testutil.Must(s.initiator.Connect(t.Context(), s.address, transfer.EndpointOptions{Path: path}))(t)
			}
			fillWith(s.local.Bytes()[:4096], 2)
			testutil.Check(t, s.put(t.Context(), 0, 4096).Wait(t.Context()))
			time.Sleep(2 * quietTime)
			wantAll(t, "the target", s.memory[:4096], 2)
		})
	}
}

func TestAFailedPutDoesNotLandAfterDeregistration(t *testing.T) {
	s := newStall(t)
	s.leavePutBehind(t)
	testutil.Check(t, s.region.Close(t.Context()))
	fillWith(s.memory[:4096], 2)
	time.Sleep(2 * quietTime)
	wantAll(t, "the deregistered memory", s.memory[:4096], 2)
}

func TestALongListStaysOutOfUCXsHands(t *testing.T) {
	s := newStall(t)
	const count = 100_000
	fillWith(s.memory, 1)
	driver := s.initiator.link.driver
	driver.post(func() { driver.session.packedBytes = 0 })
	get := s.Get(t.Context(), s.local.Span(0, 8*count), s.key.Span(0, 8).Strided(count, 16), transfer.PostOptions{})
	flights := make(chan int)
	for n := 0; n < maxFlights; n = <-flights {
		driver.post(func() { flights <- len(driver.session.flights) })
	}
	time.Sleep(50 * time.Millisecond)
	driver.post(func() { flights <- len(driver.session.flights) })
	if n := <-flights; n > maxFlights+turnOperations {
		t.Errorf("UCX has %d operations", n)
	}
	s.release()
	testutil.Check(t, get.Wait(t.Context()))
	if arrived := bytes.Count(s.local.Bytes(), []byte{1}); arrived != 8*count {
		t.Errorf("%d bytes arrived, want %d", arrived, 8*count)
	}
}

func TestFreeingARegionsMemoryFirstDoesNotHang(t *testing.T) {
	r, _ := withTargetProcess(t)
	m := testutil.Must(devicetest.Open(t, "host").Alloc(device.Pinned, 8))(t)
	local := testutil.Must(r.initiator.Register(m, transfer.LocalOnly))(t)
	put := func() *transfer.Request {
		return r.Put(t.Context(), local.Span(0, 8), r.key.Span(0, 8), transfer.PostOptions{})
	}
	testutil.Check(t, put().Wait(t.Context()))
	freed := make(chan error, 1)
	go func() { freed <- m.Free() }()
	select {
	case err := <-freed:
		testutil.Check(t, err)
		wantToEndWith(t, put(), transfer.ErrClosed)
	case <-time.After(testutil.Patience):
		t.Error("Free waits for a region that nothing uses")
	}
	testutil.Check(t, local.Close(t.Context()))
}
