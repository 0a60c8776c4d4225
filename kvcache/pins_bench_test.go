package kvcache

import (
	"cmp"
	"context"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// BenchmarkPageLocking locks and unlocks an arena. If a driver's call waits for the GPU's work, each piece pays for that.
func BenchmarkPageLocking(b *testing.B) {
	for _, driver := range []string{"host", "cuda"} {
		b.Run(driver, func(b *testing.B) {
			dev := devicetest.Open(b, driver)
			a := testutil.Must(arena.Create(512 << 20))(b)
			defer a.Release()
			for segment := range a.Nodes {
				a.Warm(b.Context(), segment)
			}
			b.Run("idle", func(b *testing.B) { measurePins(b, a, dev) })
			b.Run("busy", func(b *testing.B) {
				defer keepBusy(b, dev)()
				measurePins(b, a, dev)
			})
		})
	}
}

func measurePins(b *testing.B, a *arena.Arena, dev *device.Device) {
	var locking, unlocking time.Duration
	for b.Loop() {
		began := time.Now()
		p := startPins(b.Context(), a, dev)
		testutil.Check(b, p.awaitAll(b.Context()))
		locking, began = locking+time.Since(began), time.Now()
		p.close()
		unlocking += time.Since(began)
	}
	gibibytes := float64(b.N) * float64(a.Bytes) / (1 << 30)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(locking.Seconds()*1e3/gibibytes, "ms/GiB-to-lock")
	b.ReportMetric(unlocking.Seconds()*1e3/gibibytes, "ms/GiB-to-unlock")
}

// keepBusy runs steps of about 10 ms on a GPU, as an engine does, and reports the longest when it is stopped.
func keepBusy(b *testing.B, dev *device.Device) (stop func()) {
	queue := testutil.Must(dev.NewQueue(device.QueueOptions{}))(b)
	size, fills := int64(1<<20), 10
	if dev.Info().Driver == "cuda" {
		size, fills = 1<<30, 30
	}
	memory := testutil.Must(dev.Alloc(device.Local, size))(b)
	step := func() (err error) {
		for range fills {
			err = cmp.Or(err, queue.Fill(memory, []byte{1, 2, 3, 4}))
		}
		return cmp.Or(err, queue.Sync(b.Context()))
	}
	testutil.Check(b, step())

	var longest time.Duration
	var running sync.WaitGroup
	ctx, cancel := context.WithCancel(b.Context())
	running.Go(func() {
		for ctx.Err() == nil {
			began := time.Now()
			if err := step(); err != nil {
				b.Error(err)
				return
			}
			longest = max(longest, time.Since(began))
		}
	})
	return func() {
		cancel()
		running.Wait()
		b.ReportMetric(longest.Seconds()*1e3, "ms-longest-step")
	}
}
