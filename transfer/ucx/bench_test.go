package ucx

import (
	"bytes"
	"context"
	"crypto/rand"
	"fmt"
	"testing"
	"time"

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

// BenchmarkScatteredPages moves 16 MiB at once, and as pages that lie apart on both sides.
func BenchmarkScatteredPages(b *testing.B) {
	const page, count = 4 << 10, 4 << 10
	for _, verb := range []string{"put", "get"} {
		b.Run(verb, func(b *testing.B) {
			r, target := withTargetProcess(b)
			post, source := r.Put, r.local.Bytes()
			if verb == "get" {
				post, source = r.Get, target.memory
			}
			timed := func(local, remote transfer.Span) time.Duration {
				rand.Read(source[:page])
				began := time.Now()
				testutil.Check(b, post(context.Background(), local, remote, transfer.PostOptions{}).Wait(context.Background()))
				took := time.Since(began)
				testutil.WantBytes(b, r.local.Bytes()[:page], target.memory[:page])
				return took
			}
			var whole, scattered time.Duration
			for b.Loop() {
				whole += timed(r.local.Span(0, page*count), r.key.Span(0, page*count))
				scattered += timed(r.local.Span(0, page).Strided(count, 2*page), r.key.Span(0, page).Strided(count, 3*page))
			}
			b.ReportMetric(float64(b.N*page*count)/float64(scattered), "GB/s")
			b.ReportMetric(float64(whole)/float64(scattered), "of-contiguous")
		})
	}
}
