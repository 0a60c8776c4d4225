package device_test

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestCopyBetweenAllKinds(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(1<<20+321984+7)
		for _, from := range kinds(t, dev) {
			src := holding(t, q, from, data)
			for _, to := range kinds(t, dev) {
				want := make([]byte, len(data))
				dst := holding(t, q, to, want)
				for _, c := range []struct{ to, from, size int64 }{{5, 9, 0}, {0, 1, 1}, {1, 64, 4100}, {321984, 3, 1<<20 + 5}} {
					testutil.Check(t, q.Copy(testutil.Must(dst.Slice(c.to, c.size))(t), testutil.Must(src.Slice(c.from, c.size))(t)))
					copy(want[c.to:], data[c.from:][:c.size])
				}
				wantContents(t, q, dst, want)
			}
		}
	})
}

func TestCopyBatchScatters(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		const cells, cellBytes = 600, 4100
		random, data := rand.New(rand.NewPCG(1, 2)), noise(cells*cellBytes)
		for _, q := range []*device.Queue{newQueue(t, dev), testutil.Must(dev.WrapQueue(0))(t)} {
			want := make([]byte, len(data))
			src, dst := holding(t, q, device.Pinned, data), holding(t, q, device.Local, want)
			var dsts, srcs []device.Memory
			for from, to := range random.Perm(cells) {
				// Each cell goes in two parts, which are often neighbours and sometimes empty.
				cut := random.IntN(3) * 2050
				for _, part := range [][2]int{{0, cut}, {min(cut+random.IntN(2), cellBytes), cellBytes}} {
					size := part[1] - part[0]
					dsts = append(dsts, testutil.Must(dst.Slice(int64(to*cellBytes+part[0]), int64(size)))(t))
					srcs = append(srcs, testutil.Must(src.Slice(int64(from*cellBytes+part[0]), int64(size)))(t))
					copy(want[to*cellBytes+part[0]:], data[from*cellBytes+part[0]:][:size])
				}
			}
			testutil.Check(t, q.CopyBatch(nil, nil))
			testutil.Check(t, q.CopyBatch(dsts, srcs))
			clear(dsts)
			wantContents(t, q, dst, want)
		}
	})
}

func TestFillRepeatsAnyPattern(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q := newQueue(t, dev)
		for _, kind := range kinds(t, dev) {
			want := make([]byte, 1<<20)
			m := holding(t, q, kind, want)
			for _, c := range []struct{ offset, pattern, count int }{
				{0, 3, 300001}, {1, 1, 99}, {4, 4, 1000}, {1, 4, 900}, {2, 2, 70}, {64, 128, 5000}, {8, 12, 1}, {3, 127, 9},
				{0, 256, 1000}, {5, 1023, 70}, {4096, 4096, 200},
			} {
				pattern := noise(c.pattern)
				copy(want[c.offset:], bytes.Repeat(pattern, c.count))
				testutil.Check(t, q.Fill(testutil.Must(m.Slice(int64(c.offset), int64(c.pattern*c.count)))(t), pattern))
				clear(pattern)
				wantContents(t, q, m, want)
			}
		}
	})
}

func TestQueueMistakesChangeNothing(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(258)
		m := holding(t, q, device.Local, data)
		at := func(offset, size int64) device.Memory { return testutil.Must(m.Slice(offset, size))(t) }
		testutil.WantErrors(t, device.ErrInvalid, map[string]error{
			"sizes": q.Copy(at(0, 8), at(8, 9)), "overlap": q.Copy(at(0, 8), at(7, 8)),
			"counts":      q.CopyBatch([]device.Memory{m}, nil),
			"second pair": q.CopyBatch([]device.Memory{at(0, 8), at(8, 8)}, []device.Memory{at(16, 8), at(24, 7)}),
			"no pattern":  q.Fill(m, nil), "long pattern": q.Fill(holding(t, q, device.Local, noise(4097)), noise(4097)), "ragged pattern": q.Fill(m, noise(4)),
			"short write": q.Write(t.Context(), m, noise(3)), "long read": q.Read(t.Context(), noise(259), m),
			"no stream": testutil.ErrOf(dev.WrapQueue(12345)), "per-thread stream": testutil.ErrOf(dev.WrapQueue(2)),
		})
		wantContents(t, q, m, data)
	})
}

func TestWaitsEndWithTheirContext(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, data := newQueue(t, dev), noise(8)
		m := holding(t, q, device.Local, data)
		release := devicetest.Hold(t, q)
		ctx, cancel := context.WithCancel(t.Context())
		soon(cancel)
		into := make([]byte, 8)
		testutil.WantErrors(t, context.Canceled, map[string]error{
			"sync": q.Sync(ctx), "wait": testutil.Must(q.Record())(t).Wait(ctx),
			"write": q.Write(ctx, m, into), "read": q.Read(ctx, into, m),
		})
		release()
		wantContents(t, q, m, data)
		if slices.Max(into) != 0 {
			t.Error("a cancelled Read wrote bytes")
		}
	})
}

func TestWaitsOnAFullQueueEndWithTheirContext(t *testing.T) {
	for _, driver := range []string{"host", "opencl"} {
		t.Run(driver, func(t *testing.T) {
			q, data := newQueue(t, devicetest.Open(t, driver)), noise(8)
			m := holding(t, q, device.Local, data)
			release := devicetest.Hold(t, q)
			defer time.AfterFunc(time.Minute, release).Stop() // so that a hang is a failure
			ctx, cancel := context.WithCancel(t.Context())
			cancel()
			for range 5000 { // each leaves an event, until the queue is full
				testutil.WantErrors(t, context.Canceled, map[string]error{"sync": q.Sync(ctx)})
			}
			testutil.WantErrors(t, context.Canceled, map[string]error{"write": q.Write(ctx, m, make([]byte, 8))})
			if testutil.Must(q.Idle())(t) {
				t.Fatal("a wait outlasted the hold")
			}
			release()
			wantContents(t, q, m, data)
		})
	}
}

func TestQueueCloseDrains(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		for _, q := range []*device.Queue{newQueue(t, dev), testutil.Must(dev.WrapQueue(0))(t)} {
			m := holding(t, q, device.Pinned, []byte{0})
			release := devicetest.Hold(t, q)
			testutil.Check(t, q.Fill(m, []byte{9}))
			event := testutil.Must(q.Record())(t)
			soon(release)
			testutil.Check(t, q.Close())
			if !testutil.Must(event.Done())(t) || m.Bytes()[0] != 9 {
				t.Error("Close returned before the work was done")
			}
			testutil.WantErrors(t, device.ErrClosed, map[string]error{"fill": q.Fill(m, []byte{1})})
		}
	})
}

func TestIdleFollowsWorkWaitsAndClose(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		held, waiting := newQueue(t, dev), newQueue(t, dev)
		want := func(when string, want bool) {
			t.Helper()
			if a, b := testutil.Must(held.Idle())(t), testutil.Must(waiting.Idle())(t); a != want || b != want {
				t.Errorf("%s: the queues are idle: %v and %v", when, a, b)
			}
		}
		want("new", true)
		release := devicetest.Hold(t, held)
		testutil.Check(t, waiting.WaitFor(testutil.Must(held.Record())(t)))
		want("held", false)
		release()
		testutil.Check(t, errors.Join(held.Sync(t.Context()), waiting.Sync(t.Context())))
		want("after Sync", true)
		testutil.Check(t, dev.Close())
		want("closed", true)
	})
}
