package owner

import (
	"bytes"
	"encoding/binary"
	"encoding/gob"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// BenchmarkLease is the owner's cost for one part in a full arena, through a window of 64 leases that end one by one.
func BenchmarkLease(b *testing.B) {
	const partBytes, window, parts = 64 << 10, 64, 1024
	o, err := Open(b.Context(), Config{RAMBytes: parts * partBytes, Policy: "lru"})
	testutil.Check(b, err)
	defer o.Close(b.Context())
	c := o.Connect()
	defer c.Close()
	var number, stored uint64
	deliver := func(g proto.Grant) {
		if g.Extents == nil {
			b.Fatalf("no lease: %v", g.Err)
		}
	}
	run := func(store bool, count int) {
		requests, ending := make([]proto.Request, 1), make([]proto.Ending, 1)
		for i := range count + window {
			if i >= window {
				ending[0] = proto.Ending{Lease: number + uint64(i-window), Moved: true}
				_ = c.End(b.Context(), ending) // deliver notices.
			}
			if i < count {
				key := stored - uint64(i%(2*window))
				if store {
					stored++
					key = stored
				}
				requests[0] = proto.Request{Lease: number + uint64(i), Part: proto.Part{Shelf: proto.Shelf{Ranks: 1}}, Bytes: partBytes}
				binary.LittleEndian.PutUint64(requests[0].Part.Key[:], key)
				_ = c.Begin(proto.Batch{Store: store, Requests: requests}, deliver)
			}
		}
		number += uint64(count)
	}
	run(true, 2*parts)
	b.Run("store", func(b *testing.B) { run(true, b.N) })
	b.Run("load", func(b *testing.B) { run(false, b.N) })
}

// BenchmarkIndexBytes is the heap that a chunk takes in a full arena, with the policy's history.
func BenchmarkIndexBytes(b *testing.B) {
	const chunks = 200_000
	memory := arena.OnHeap(chunks * proto.PageBytes)
	heap := func() float64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return float64(stats.HeapAlloc)
	}
	for name, quota := range map[string]proto.Quota{"plain": {}, "ttl": {TTL: time.Hour}, "quota and ttl": {RAMBytes: memory.Bytes / 16 * 15, TTL: time.Hour}} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				before := heap()
				memory.Retain()
				o := testutil.Must(Open(b.Context(), Config{Arena: memory, DefaultQuota: quota}))(b)
				storeRange(b, o.Connect(), 0, 8*chunks)
				b.ReportMetric((heap()-before)/float64(o.Stats().Chunks), "B/chunk")
				testutil.Check(b, o.Close(b.Context()))
			}
		})
	}
}

// BenchmarkLookup is the owner's cost for a prompt of 64 keys among 16,384, which the last of some alternatives has.
func BenchmarkLookup(b *testing.B) {
	const promptKeys, prompts = 64, 256
	o, err := Open(b.Context(), Config{RAMBytes: promptKeys * prompts * proto.PageBytes})
	testutil.Check(b, err)
	defer o.Close(b.Context())
	c := o.Connect()
	defer c.Close()
	keys := make([]proto.Key, promptKeys*prompts)
	for i := range keys {
		binary.LittleEndian.PutUint64(keys[i][:], uint64(i+1))
		request := proto.Request{Lease: uint64(i), Part: proto.Part{Shelf: proto.Shelf{Ranks: 1}, Key: keys[i]}, Bytes: 1}
		testutil.Check(b, c.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(proto.Grant) {}))
		testutil.Check(b, c.End(b.Context(), []proto.Ending{{Lease: request.Lease, Moved: true}}))
	}
	for _, count := range []int{1, 4} {
		var alternatives [][]proto.Shelf
		for split := count - 1; split >= 0; split-- {
			alternatives = append(alternatives, []proto.Shelf{{Namespace: proto.Namespace{15: byte(split)}, Ranks: 1}})
		}
		b.Run(fmt.Sprint("alternatives=", count), func(b *testing.B) {
			for i := 0; b.Loop(); i++ {
				q := proto.Query{Shelves: alternatives[0], Others: alternatives[1:], Keys: keys[i%prompts*promptKeys:][:promptKeys]}
				if answer, err := c.Lookup(b.Context(), q); len(answer.Tiers) != promptKeys {
					b.Fatalf("%d hits: %v", len(answer.Tiers), err)
				}
			}
		})
	}
}

// BenchmarkReplace is the owners' work while a replacement keeps clients waiting.
func BenchmarkReplace(b *testing.B) {
	for _, chunks := range []int{30_000, 1_000_000} {
		b.Run(fmt.Sprint("chunks=", chunks), func(b *testing.B) {
			o := testutil.Must(Open(b.Context(), Config{Arena: arena.OnHeapIn(int64(chunks)*proto.PageBytes, 256<<20)}))(b)
			storeRange(b, o.Connect(), 0, chunks+chunks/2)
			for b.Loop() {
				began := time.Now()
				o.Freeze(b.Context())
				old := o.Bequeath(b.Context())
				b.ReportMetric(float64(time.Since(began).Milliseconds()), "ms-to-bequeath")
				var wire bytes.Buffer
				legacy := &Legacy{Arena: old.Arena}
				testutil.Check(b, gob.NewEncoder(&wire).Encode(&old.Estate))
				testutil.Check(b, gob.NewDecoder(&wire).Decode(&legacy.Estate))
				o = testutil.Must(Open(b.Context(), Config{RAMBytes: old.Arena.Bytes, Predecessor: legacy}))(b)
				began = time.Now()
				testutil.Equal(b, "chunks", o.Inherit(), chunks)
				b.ReportMetric(float64(time.Since(began).Milliseconds()), "ms-to-inherit")
				old.Arena.Release()
			}
			testutil.Check(b, o.Close(b.Context()))
		})
	}
}
