package kerneltest

import (
	"cmp"
	"flag"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

var pairs = flag.Int("pairs", 0, "put-and-signal pairs of each stress run (default 2^20 on a GPU, and 2^15 on the host or over UCX)")

func (r *rig) lanes() int {
	if r.onGPU() {
		return 64
	}
	return 2
}

// stream sends records from many lanes, each put followed by a signal, to a consumer that is already watching.
func (r *rig) stream(t *testing.T, l level, count int, signals Allocation, signalFirst uint32) findings {
	const channels = 4
	// A record has 16 bytes for each thread that copies it.
	threads := []int{1, 32, 64}[l.number]
	s, grid := Stream{Lanes: r.lanes(), Words: max(8, 2*threads)}, device.Grid{Blocks: r.lanes()}
	if r.onGPU() {
		grid = device.Grid{Blocks: threads, Threads: s.Lanes}
	}
	s.Records = count / s.Lanes
	var source transfer.Key
	size := int64(s.Lanes * s.Records * s.Words * 8)
	testutil.Check(t, r.Alloc(open(size), &source))
	r.ask(t, "Alloc", open(size), &s.Target)
	r.ask(t, "Alloc", sized(signals, int64(s.Lanes*8)), &s.Signals)
	whole := func(key transfer.Key) []transfer.Span { return []transfer.Span{key.Span(0, key.Size())} }
	opts := transfer.KernelOptions{Channels: channels}
	if r.onGPU() && !r.nearby {
		opts.RingCommands = 1 << 16 // each batch waits for many turns on the GPU
	}
	request, handle := r.prepare(t, whole(source), whole(s.Target), whole(s.Signals), opts)

	r.ask(t, "Consume", s, nil)
	clear(r.report.Bytes())
	testutil.Check(t, r.queue.Launch(r.kernels["produce"], grid, handle, uint32(l.number), uint32(s.Records), uint32(s.Words),
		uint32(channels), signalFirst, r.regions[source].Memory(), r.report))
	testutil.Check(t, cmp.Or(r.queue.Sync(t.Context()), request.Flush(t.Context())))
	if status := r.begun(); status != 0 {
		t.Errorf("the producer ended with status %d", status)
	}
	var sum [3]uint64
	r.ask(t, "Findings", struct{}{}, &sum)
	testutil.Check(t, cmp.Or(request.Close(t.Context()), r.Deregister(source, nil)))
	r.ask(t, "Deregister", s.Target, nil)
	return findings{sum[0], sum[1], sum[2]}
}

func (r *rig) testOrder(t *testing.T, l level, signals Allocation) {
	count := 1 << 15
	// UCX's TCP transport sends each record by itself.
	if r.onGPU() && r.way != overUCX {
		count = 1 << 20
	}
	count = cmp.Or(*pairs, count)
	found := r.stream(t, l, count, signals, 0)
	if t.Logf("%d pairs: %+v", count, found); found.Wrong > 0 || found.Unseen > 0 || found.Looks == 0 {
		t.Errorf("the consumer found %+v", found)
	}
}

// Two processes take turns on one GPU, so only the ways within one have the consumer watch while the bytes land.
func TestASignalNeverComesBeforeItsData(t *testing.T) {
	each(t, []way{direct, proxy, nearDirect, nearProxy, overUCX}, func(t *testing.T, r *rig) {
		if !r.onGPU() {
			r.testOrder(t, levels[0], Allocation{})
			return
		}
		for _, l := range levels[:3] {
			t.Run(l.name, func(t *testing.T) { r.testOrder(t, l, Allocation{}) })
		}
		if r.way == nearDirect {
			t.Run("with the signal through the proxy", func(t *testing.T) { r.testOrder(t, levels[1], Allocation{Kind: device.Pinned}) })
		}
	})
}

func TestTheConsumerNoticesASignalWithoutData(t *testing.T) {
	each(t, []way{nearDirect}, func(t *testing.T, r *rig) {
		// Each lane has one record of 8 words, which is wrong when its signal is seen, and again at the end.
		if found, want := r.stream(t, levels[0], r.lanes(), Allocation{}, 1), uint64(2*8*r.lanes()); found.Wrong != want {
			t.Errorf("the consumer found %+v, want %d wrong words", found, want)
		}
	})
}

// Each block takes all of a multiprocessor's shared memory, and most wait for the ring. No other kernel can start meanwhile.
func TestAGridThatFillsTheGPUIsServed(t *testing.T) {
	const blocks, records, words = 1024, 4, 4096
	r := newRig(t, Config{Driver: "cuda", Timeout: 2 * time.Second}, nearProxy)
	source := r.local(t, open(blocks*records*words*8))
	target, signals := r.remote(t, sized(Allocation{Plain: true}, source.Size())), r.remote(t, sized(Allocation{Plain: true}, blocks*8))
	request, handle := r.prepare(t, source.whole(), target.whole(), signals.whole(), transfer.KernelOptions{RingCommands: 64})
	testutil.Check(t, r.queue.Launch(r.kernels["produce"], device.Grid{Blocks: blocks, Threads: 256, SharedBytes: r.device.Info().SharedBytes},
		handle, uint32(levels[2].number), uint32(records), uint32(words), uint32(1), uint32(0), r.regions[source.Key].Memory(), r.report))
	testutil.Check(t, cmp.Or(r.queue.Sync(t.Context()), request.Flush(t.Context())))
	for word := range view[uint64](target.want) {
		view[uint64](target.want)[word], view[uint64](signals.want)[word%blocks] = content(word), records
	}
	r.verify(t, target, signals)
}
