package transfer_test

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
)

const besideBytes = 32 << 20

// BenchmarkBesideSlowPeers gives one peer's rate of puts while another's trickle in over 64 streams, over its rate alone.
// A file, like a GPU's memory, goes through the stages that all peers share.
func BenchmarkBesideSlowPeers(b *testing.B) {
	for _, kind := range []string{"host", "file", "cuda"} {
		b.Run(kind, func(b *testing.B) {
			var dev *device.Device
			if kind == "cuda" {
				dev = devicetest.Open(b, kind)
			}
			target := newAgent(b, transfer.Options{Cleartext: true})
			var region *transfer.Region
			switch kind {
			case "host":
				region = testutil.Must(target.Alloc(b.Context(), 2*besideBytes, transfer.ReadWrite))(b)
			case "file":
				file := testutil.Must(os.Create(filepath.Join(b.TempDir(), "region")))(b)
				defer file.Close()
				testutil.Check(b, file.Truncate(2*besideBytes))
				region = testutil.Must(target.RegisterFile(file, transfer.ReadWrite))(b)
			default:
				region = testutil.Must(target.AllocOn(b.Context(), dev, device.Local, 2*besideBytes, transfer.ReadWrite))(b)
			}
			relay := transfertest.NewRelay(b, target.Address())
			healthy, slow := putter(b, target.Address(), 8, region.Span(0, besideBytes)), putter(b, relay.Address, 64, region.Span(besideBytes, besideBytes))
			var alone, beside time.Duration
			for b.Loop() {
				alone += healthy()
				stop := trickle(relay, slow)
				beside += healthy()
				stop()
			}
			b.ReportMetric(float64(alone)/float64(beside), "of-alone")
		})
	}
}

// putter returns what times a put of a new agent's, whose streams are open.
func putter(b *testing.B, to transfer.Address, streams int, remote transfer.Span) func() time.Duration {
	agent := newAgent(b, transfer.Options{Cleartext: true, Streams: streams})
	endpoint, local := connect(b, agent, to, transfer.TCP), register(b, agent, make([]byte, remote.Size))
	put := func() time.Duration {
		began := time.Now()
		if err := endpoint.Put(context.Background(), local, remote, transfer.PostOptions{}).Wait(context.Background()); err != nil {
			b.Error(err)
		}
		return time.Since(began)
	}
	for range streams {
		put()
	}
	return put
}

// trickle lets a put through the relay at 64 KiB a millisecond at most. It returns once that has begun.
func trickle(relay transfertest.Relay, put func() time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	relay.Up.StallAfter(0)
	running.Go(func() { put() })
	running.Go(func() {
		defer relay.Up.Resume()
		for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
			relay.Up.StallAfter(64 << 10)
		}
	})
	time.Sleep(50 * time.Millisecond)
	return func() {
		cancel()
		running.Wait()
	}
}
