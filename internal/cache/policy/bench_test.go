package policy

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"time"
)

const benchRun = 512

// eachSize runs a benchmark for each policy and size of tier.
func eachSize(b *testing.B, bench func(b *testing.B, p Policy, chunks int)) {
	for _, name := range Names() {
		for _, chunks := range []int{10_000, 100_000, 1_000_000} {
			b.Run(fmt.Sprint(name, "/", chunks), func(b *testing.B) { bench(b, newCache(b, name).Policy, chunks) })
		}
	}
}

// BenchmarkTouch looks up random runs, each of chunks that were stored together.
func BenchmarkTouch(b *testing.B) { benchTouch(b, false) }

// BenchmarkTouchScattered is the worst case: no two chunks of a run lie together in memory.
func BenchmarkTouchScattered(b *testing.B) { benchTouch(b, true) }

func benchTouch(b *testing.B, scattered bool) {
	eachSize(b, func(b *testing.B, p Policy, chunks int) {
		handles := make([]Handle, chunks/benchRun*benchRun)
		for i := range handles {
			handles[i] = p.Add(Chunk{Ref: uint32(i), ID: idOf(uint32(i))})
		}
		r := rand.New(rand.NewPCG(1, 1))
		if scattered {
			r.Shuffle(len(handles), func(i, j int) { handles[i], handles[j] = handles[j], handles[i] })
		}
		runs := slices.Collect(slices.Chunk(handles, benchRun))
		for _, run := range runs {
			p.Touch(run)
		}
		for b.Loop() {
			p.Touch(runs[r.IntN(len(runs))])
		}
		b.ReportMetric(float64(b.Elapsed())/float64(b.N)/benchRun, "ns/chunk")
	})
}

// BenchmarkStore adds requests of 16 new chunks to a full tier with a full history, each chunk evicting another.
func BenchmarkStore(b *testing.B) {
	eachSize(b, func(b *testing.B, p Policy, chunks int) {
		before := heapBytes()
		var ref uint32
		var parent Handle
		store := func() {
			if ref++; ref%16 == 0 {
				parent = None
			}
			parent = p.Add(Chunk{Ref: ref, ID: idOf(ref), Parent: parent, Orphan: ref%16 != 0 && parent == None})
			if int(ref) > chunks {
				if victim, _ := p.Evict(always); victim == ref {
					parent = None
				}
			}
		}
		pauses := make([]time.Duration, chunks*8/1000)
		for i := range pauses {
			for range 1000 {
				start := time.Now()
				store()
				pauses[i] = max(pauses[i], time.Since(start))
			}
		}
		for b.Loop() {
			store()
		}
		slices.Sort(pauses)
		b.ReportMetric(float64(pauses[len(pauses)/2]), "ns/slowest-of-1000")
		b.ReportMetric(float64(heapBytes()-before)/float64(chunks), "B/chunk")
		runtime.KeepAlive(p)
	})
}

func heapBytes() int64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc)
}
