package ucx

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// BenchmarkRequests moves one buffer over and over between two processes, as ucx_perftest does.
func BenchmarkRequests(b *testing.B) {
	for _, verb := range []string{"put", "get"} {
		for _, c := range []struct{ size, inFlight int }{{8, 1}, {1 << 20, 1}, {1 << 20, 8}, {1 << 20, 32}} {
			b.Run(fmt.Sprintf("%s/bytes=%d/inflight=%d", verb, c.size, c.inFlight), func(b *testing.B) {
				r, target := withTargetProcess(b)
				post, source := r.put, r.local.Bytes()
				if verb == "get" {
					post, source = r.get, target.memory
				}
				rand.Read(source[:c.size])
				ctx, window := context.Background(), make([]*transfer.Request, c.inFlight)
				b.SetBytes(int64(c.size))
				b.ResetTimer()
				for i := range b.N {
					slot := &window[i%c.inFlight]
					if *slot != nil {
						testutil.Check(b, (*slot).Wait(ctx))
					}
					*slot = post(ctx, 0, int64(c.size))
				}
				testutil.Check(b, r.Flush(ctx).Wait(ctx))
				b.StopTimer()
				if !bytes.Equal(r.local.Bytes()[:c.size], target.memory[:c.size]) {
					b.Fatal("the bytes differ")
				}
			})
		}
	}
}
