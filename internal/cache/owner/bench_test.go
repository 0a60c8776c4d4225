package owner

import (
	"encoding/binary"
	"testing"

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
