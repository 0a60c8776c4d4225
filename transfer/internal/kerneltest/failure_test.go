package kerneltest

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/ring"
)

func TestAMistakeIsFinalAndMovesNothing(t *testing.T) {
	each(t, []way{nearDirect, nearProxy}, func(t *testing.T, r *rig) {
		local, remote := r.local(t, open(64)), r.remote(t, open(64))
		readable, writable := r.remote(t, Allocation{Size: 64, Access: transfer.ReadOnly}), r.remote(t, Allocation{Size: 64, Access: transfer.WriteOnly})
		areas := []*area{local, remote, readable, writable}
		r.scramble(t, rand.NewChaCha8([32]byte{}), areas...)
		mistakes := map[ring.Status][]step{
			ring.BadIndex: {
				{call: put, index: 3}, {call: getPart, index: math.MaxUint32}, r.list(putList, 0, 0, 3), {call: put, channel: 1},
				{call: signal, index: 2}, {call: write, index: math.MaxUint32, count: 8}, {call: flush, channel: 1}, {call: putList, count: 8},
			},
			ring.BadRange: {
				{call: putPart, offset: 1, amount: 64}, {call: getPart, offset: 65}, {call: putPart, offset: math.MaxUint64, amount: 2},
				{call: putPart, offset: 2, amount: math.MaxUint64}, {call: signal, offset: 4}, {call: signal, offset: 16},
				{call: write, count: 3}, {call: write}, {call: write, count: 264}, {call: write, offset: 2, count: 4},
			},
			ring.Denied: {{call: put, index: 1}, {call: get, index: 2}, {call: putAll}, {call: getAll}, r.list(getList, 1, 0, 2), {call: signal, index: 1}},
		}
		r.eachLevel(t, func(t *testing.T, l level) {
			for want, steps := range mistakes {
				for _, s := range steps {
					request, handle := r.prepare(t, slices.Repeat(local.whole(), 3), slices.Concat(remote.whole(), readable.whole(), writable.whole()),
						[]transfer.Span{remote.Span(0, 20), writable.Span(0, 8)}, transfer.KernelOptions{})
					r.expect(t, launch{handle: handle, level: l, steps: []step{s, {call: signal, amount: 1}, {call: poll}}}, want, want, want)
					testutil.WantErrorOf(t, "Flush", request.Flush(t.Context()), want.Err())
					testutil.Check(t, request.Close(t.Context()))
					testutil.WantErrorOf(t, "Err", request.Err(), want.Err())
				}
			}
			r.verify(t, areas...)
		})
	})
}

func TestNoSignalFollowsAPutThatThePeerRefuses(t *testing.T) {
	each(t, []way{nearProxy}, func(t *testing.T, r *rig) {
		local, remote, flag := r.local(t, open(64)), r.remote(t, open(64)), r.remote(t, open(8))
		request, handle := r.prepare(t, local.whole(), remote.whole(), flag.whole(), transfer.KernelOptions{})
		r.ask(t, "Deregister", remote.Key, nil)
		l := launch{handle: handle, level: levels[0], steps: []step{{call: put}, {call: signal, amount: 1}, {call: flush}}}
		if r.start(t, l); r.finish(t, l)[2] != ring.Stale {
			t.Errorf("the kernel was not told; the host has %v", request.Err())
		}
		testutil.Check(t, request.Close(t.Context()))
		r.verify(t, flag)
	})
}

// A scene is a kernel that would go on for ever.
type scene struct {
	*rig
	launch
	request      *transfer.KernelRequest
	source, sink *area
}

func (r *rig) newScene(t *testing.T, l level, waiting bool) *scene {
	s := &scene{rig: r, source: r.local(t, open(64<<10)), sink: r.remote(t, open(64<<10+8))}
	s.request, s.handle = r.prepare(t, s.source.whole(), []transfer.Span{s.sink.Span(8, 64<<10)}, s.sink.whole(), transfer.KernelOptions{RingCommands: 4})
	s.level, s.repeat, s.launch.steps = l, patience, []step{{call: put}, {call: signal, amount: 1}}
	if waiting {
		clear(r.lists.Bytes()[:8])
		s.launch.steps = []step{{call: wait, amount: 1, memory: r.lists.Address()}}
	}
	r.start(t, s.launch)
	testutil.Eventually(t, "running", func() bool { return r.begun() > 16 || waiting && r.begun() > 0 })
	return s
}

func (s *scene) expectEnd(t *testing.T, want ring.Status) {
	t.Helper()
	if got := s.finish(t, s.launch); got[len(got)-1] != want {
		t.Errorf("the kernel ended with %v, want %v; the host has %v", got, want, s.request.Err())
	}
	if got := ring.StatusOf(s.request.Err()); got != want || s.request.Err() == nil {
		t.Errorf("the host has %v, want status %v", s.request.Err(), want)
	}
	testutil.WantErrorOf(t, "a post", s.request.Put(t.Context(), transfer.Selection{}, transfer.PostOptions{}).Wait(t.Context()), s.request.Err())
	testutil.Check(t, s.request.Close(t.Context()))
	s.repeat = 0
	s.expect(t, s.launch, slices.Repeat([]ring.Status{want}, len(s.launch.steps))...)
}

func TestEveryEndReachesARunningKernel(t *testing.T) {
	ends := []struct {
		name string
		want ring.Status
		end  func(*testing.T, *scene)
	}{
		{"cancel", ring.Cancelled, func(_ *testing.T, s *scene) { s.request.Cancel() }},
		{"close", ring.Closed, func(t *testing.T, s *scene) { testutil.Check(t, s.request.Close(t.Context())) }},
		{"local region", ring.Closed, func(t *testing.T, s *scene) { testutil.Check(t, s.Deregister(s.source.Key, nil)) }},
		{"remote region", ring.Stale, func(t *testing.T, s *scene) { s.ask(t, "Deregister", s.sink.Key, nil) }},
	}
	each(t, []way{direct, proxy, nearDirect, overUCX}, func(t *testing.T, r *rig) {
		for i, e := range ends {
			for _, waiting := range []bool{false, true} {
				// Over TCP only a call finds out that a remote region is gone.
				if waiting && e.want == ring.Stale && r.path == transfer.TCP {
					continue
				}
				t.Run(e.name, func(t *testing.T) {
					l := levels[0]
					if r.onGPU() {
						l = levels[i]
					}
					s := r.newScene(t, l, waiting)
					e.end(t, s)
					s.expectEnd(t, e.want)
				})
			}
		}
		t.Run("agent", func(t *testing.T) {
			s := r.newScene(t, levels[0], false)
			testutil.Check(t, r.agent.Close(t.Context()))
			s.expectEnd(t, ring.Closed)
		})
	})
}

func TestKillingThePeerEndsTheKernel(t *testing.T) {
	for name, waiting := range map[string]bool{"sending": false, "waiting": true} {
		t.Run(name, func(t *testing.T) {
			each(t, []way{direct, proxy, overUCX}, func(t *testing.T, r *rig) {
				s := r.newScene(t, levels[0], waiting)
				testutil.Check(t, r.process.Process.Kill())
				s.expectEnd(t, ring.Unreachable)
				_ = r.process.Wait() // it says that it was killed
			})
		})
	}
}

// stopPeer stops the peer's process until the test ends, or continues it.
func (r *rig) stopPeer(t *testing.T) {
	testutil.Check(t, r.process.Process.Signal(syscall.SIGSTOP))
	testutil.Must(syscall.Wait4(r.process.Process.Pid, nil, syscall.WUNTRACED, nil))(t)
	t.Cleanup(func() { testutil.Check(t, r.process.Process.Signal(syscall.SIGCONT)) })
}

func TestACancelEndsTheHostsPostsToo(t *testing.T) {
	r := newRig(t, Config{Driver: "host"}, proxy)
	request, _ := r.prepare(t, r.local(t, open(8)).whole(), r.remote(t, open(8)).whole(), nil, transfer.KernelOptions{})
	r.stopPeer(t)
	var posts []*transfer.Request
	for range 10 {
		posts = append(posts, request.Get(t.Context(), transfer.Selection{}, transfer.PostOptions{}))
	}
	request.Cancel()
	for _, post := range posts {
		testutil.WantErrorOf(t, "a post", post.Wait(t.Context()), context.Canceled)
	}
}

func TestAFullRingWaitsAndAStoppedPeerEndsTheWait(t *testing.T) {
	for _, driver := range []string{"host", "cuda"} {
		t.Run(driver, func(t *testing.T) {
			r := newRig(t, Config{Driver: driver, Timeout: 5 * time.Second}, proxy)
			s := r.newScene(t, levels[0], false)
			stall := func() (at uint32) {
				r.stopPeer(t)
				testutil.Eventually(t, "stalled", func() bool {
					at = r.begun()
					time.Sleep(100 * time.Millisecond)
					return r.begun() == at
				})
				return at
			}
			at := stall()
			testutil.Check(t, cmp.Or(s.request.Err(), r.process.Process.Signal(syscall.SIGCONT)))
			testutil.Eventually(t, "running again", func() bool { return r.begun() > at+16 })
			stall()
			s.expectEnd(t, ring.Failed)
			testutil.WantErrorOf(t, "Err", s.request.Err(), context.DeadlineExceeded)
		})
	}
}

func TestAWaitTimesOutAndIsNotFinal(t *testing.T) {
	each(t, []way{proxy}, func(t *testing.T, r *rig) {
		remote := r.remote(t, open(8))
		request, handle := r.prepare(t, nil, nil, remote.whole(), transfer.KernelOptions{Channels: 2})
		view[uint64](r.lists.Bytes())[0] = 5
		word := r.lists.Address()
		r.stopPeer(t)
		r.eachLevel(t, func(t *testing.T, l level) {
			r.expect(t, launch{handle: handle, level: l, timeout: 5 * time.Millisecond, steps: []step{
				{call: wait, amount: 6, memory: word}, {call: waitAlone, amount: 6, memory: word}, {call: signal, amount: 1}, {call: flush}, {call: poll},
				{call: poll, channel: 1}, {call: wait, amount: 5, memory: word}, {call: waitAlone, amount: 4, memory: word},
			}}, ring.Timeout, ring.Timeout, ring.OK, ring.Timeout, ring.Pending)
			remote.want[0]++
		})
		brief, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
		defer cancel()
		testutil.WantErrorOf(t, "Flush", request.Flush(brief), context.DeadlineExceeded)
		testutil.Check(t, cmp.Or(r.process.Process.Signal(syscall.SIGCONT), request.Flush(t.Context())))
		r.verify(t, remote)
	})
}

func TestFreeingRegisteredMemoryEndsTheRequest(t *testing.T) {
	each(t, []way{nearDirect}, func(t *testing.T, r *rig) {
		memory := testutil.Must(r.device.Alloc(device.Local, 64))(t)
		region := testutil.Must(r.agent.Register(memory, transfer.LocalOnly))(t)
		request, handle := r.prepare(t, []transfer.Span{region.Span(0, 64)}, r.remote(t, open(64)).whole(), nil, transfer.KernelOptions{})
		testutil.Check(t, memory.Free())
		testutil.WantErrorOf(t, "Err", request.Err(), transfer.ErrClosed)
		r.expect(t, launch{handle: handle, level: levels[0], steps: []step{{call: put}}}, ring.Closed)
	})
}

func TestAnOldHandleCannotUseItsSlotsNextRequest(t *testing.T) {
	each(t, []way{nearDirect}, func(t *testing.T, r *rig) {
		remote := r.remote(t, open(8))
		request, old := r.prepare(t, nil, nil, remote.whole(), transfer.KernelOptions{})
		request.Cancel()
		testutil.Check(t, request.Close(t.Context()))
		var handle uint64
		for range ring.MaxHandles {
			_, handle = r.prepare(t, nil, nil, nil, transfer.KernelOptions{})
		}
		if handle<<16 != old<<16 {
			t.Fatalf("the last handle, %#x, does not have the slot of %#x", handle, old)
		}
		_, _, err := r.endpoint.PrepareKernel(t.Context(), nil, nil, nil, transfer.KernelOptions{Device: r.device})
		testutil.WantErrorOf(t, "one request too many", err, transfer.ErrLimit)
		for handle, want := range map[uint64]ring.Status{handle: ring.OK, old: ring.Closed, 0: ring.BadHandle} {
			r.expect(t, launch{handle: handle, level: levels[0], steps: []step{{call: poll}, {call: flush}}}, want, want)
		}
	})
}

// The driver has fewer hardware queues than a program has streams. No stream's kernel may hold up the proxy or a cancel.
func TestAKernelOnAnyStreamIsServed(t *testing.T) {
	r := newRig(t, Config{Driver: "cuda", Timeout: 3 * time.Second}, nearProxy)
	local, remote := r.local(t, open(4096)), r.remote(t, open(4096+8))
	var queues []*device.Queue
	for i := range 40 {
		queues = append(queues, testutil.Must(r.device.NewQueue(device.QueueOptions{HighPriority: i >= 24}))(t))
	}
	for i, queue := range queues {
		request, handle := r.prepare(t, []transfer.Span{local.Span(0, 16).Strided(64, 32)}, []transfer.Span{remote.Span(8, 16).Strided(64, 32)},
			remote.whole(), transfer.KernelOptions{})
		l := launch{handle: handle, level: levels[0], repeat: 3 * time.Second, steps: []step{{call: putAll}, {call: signal}, {call: flush}}}
		r.queue = queue
		r.start(t, l)
		// What is queued behind a kernel blocks its hardware queue.
		testutil.Check(t, queue.Fill(r.lists, []byte{0}))
		testutil.Eventually(t, "running", func() bool { return r.begun() > 12 || request.Err() != nil })
		request.Cancel()
		if got := r.finish(t, l); got[2] != ring.Cancelled {
			t.Errorf("on stream %d the kernel ended with %v; the host has %v", i, got, request.Err())
		}
		testutil.Check(t, request.Close(t.Context()))
	}
}

// Freeing memory waits for running kernels, and meanwhile the driver takes no copy that could tell them to stop.
func TestACancelArrivesWhileTheDriverIsBlocked(t *testing.T) {
	for _, w := range []way{nearDirect, nearProxy} {
		r := newRig(t, Config{Driver: "cuda"}, w)
		for _, waiting := range []bool{false, true} {
			memory, freed := testutil.Must(r.device.Alloc(device.Local, 64<<20))(t), make(chan error)
			s := r.newScene(t, levels[0], waiting)
			go func() { freed <- memory.Free() }()
			time.Sleep(50 * time.Millisecond)
			s.request.Cancel()
			s.expectEnd(t, ring.Cancelled)
			testutil.Check(t, <-freed)
		}
	}
}
