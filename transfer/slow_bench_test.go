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

const (
	besideBytes = 32 << 20
	// trickleStart is how long a slow put is given to begin.
	trickleStart = 50 * time.Millisecond
)

// BenchmarkBesideSlowPeers gives one peer's rate of puts while another's trickle in over 64 streams, or stop midway, over its rate alone.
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
			healthy, checkHealthy := putter(b, target.Address(), 8, region.Span(0, besideBytes))
			slow, checkSlow := putter(b, relay.Address, 64, region.Span(besideBytes, besideBytes))
			beside := func(trickles time.Duration) time.Duration {
				defer trickle(relay, slow, trickles)()
				return healthy()
			}
			var alone, besideSlow, besideStopped time.Duration
			for b.Loop() {
				alone += healthy()
				besideSlow += beside(time.Hour)
				besideStopped += beside(trickleStart / 2)
			}
			checkHealthy()
			checkSlow()
			b.ReportMetric(float64(alone)/float64(besideSlow), "of-alone")
			b.ReportMetric(float64(alone)/float64(besideStopped), "of-alone-if-stopped")
		})
	}
}

// putter returns what times a put of a new agent's, whose streams are open, and what checks the last one's bytes.
func putter(b *testing.B, to transfer.Address, streams int, remote transfer.Span) (put func() time.Duration, check func()) {
	agent, sent := newAgent(b, transfer.Options{Cleartext: true, Streams: streams}), testutil.RandomBytes(uint64(streams), int(remote.Size))
	endpoint, local := connect(b, agent, to, transfer.TCP), register(b, agent, sent)
	put = func() time.Duration {
		for at := 0; at < len(sent); at += 4 << 10 {
			sent[at]++ // So that no page of an earlier put passes.
		}
		began := time.Now()
		if err := endpoint.Put(context.Background(), local, remote, transfer.PostOptions{}).Wait(context.Background()); err != nil {
			b.Error(err)
		}
		return time.Since(began)
	}
	for range streams {
		put()
	}
	return put, func() {
		back := make([]byte, len(sent))
		testutil.Check(b, endpoint.Get(b.Context(), register(b, agent, back), remote, transfer.PostOptions{}).Wait(b.Context()))
		testutil.WantBytes(b, back, sent)
	}
}

// trickle lets a put through the relay at 64 KiB a millisecond at most, and after some time not at all. It returns once that has begun.
func trickle(relay transfertest.Relay, put func() time.Duration, lasts time.Duration) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	relay.Up.StallAfter(0)
	running.Go(func() { put() })
	running.Go(func() {
		defer relay.Up.Resume()
		for began := time.Now(); ctx.Err() == nil && time.Since(began) < lasts; time.Sleep(time.Millisecond) {
			relay.Up.StallAfter(64 << 10)
		}
		<-ctx.Done()
	})
	time.Sleep(trickleStart)
	return func() {
		cancel()
		running.Wait()
	}
}
