package device_test

import (
	"errors"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

const moment = 20 * time.Millisecond

// soon calls f once the caller has had time to start waiting.
func soon(f func()) { time.AfterFunc(moment, f) }

func TestWaitForOrdersQueues(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		first := newQueue(t, dev)
		second := testutil.Must(devicetest.Open(t, dev.Info().Name).NewQueue(device.QueueOptions{HighPriority: true}))(t)
		between, result := holding(t, first, device.Local, []byte{0}), holding(t, first, device.Local, []byte{0})
		release := devicetest.Hold(t, first)
		testutil.Check(t, first.Fill(between, []byte{5}))
		filled := testutil.Must(first.Record())(t)
		testutil.Check(t, errors.Join(second.WaitFor(filled), filled.Close(), second.Copy(result, between)))
		copied := testutil.Must(second.Record())(t)
		time.Sleep(moment)
		if testutil.Must(copied.Done())(t) {
			t.Error("the second queue ran ahead")
		}
		release()
		wantContents(t, second, result, []byte{5})
	})
}

// The driver may make the next event out of the closed one.
func TestAClosedEventLeavesNoTraceInTheNext(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		held, waiting, idle := newQueue(t, dev), newQueue(t, dev), newQueue(t, dev)
		release := devicetest.Hold(t, held)
		pending := testutil.Must(held.Record())(t)
		testutil.Check(t, errors.Join(waiting.WaitFor(pending), pending.Close(), idle.Sync(t.Context())))
		start, behind := testutil.Must(idle.RecordTimed())(t), testutil.Must(waiting.Record())(t)
		time.Sleep(moment)
		if testutil.Must(behind.Done())(t) {
			t.Error("the waiting queue ran ahead")
		}
		release()
		testutil.Check(t, errors.Join(behind.Wait(t.Context()), behind.Close()))
		end := testutil.Must(idle.RecordTimed())(t)
		testutil.Check(t, errors.Join(end.Wait(t.Context()), testutil.ErrOf(end.Since(start))))
	})
}

func TestEventsTimeTheWorkBetweenThem(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, began := newQueue(t, dev), time.Now()
		start, untimed := testutil.Must(q.RecordTimed())(t), testutil.Must(q.Record())(t)
		testutil.Check(t, untimed.Wait(t.Context()))
		release := devicetest.Hold(t, q)
		end := testutil.Must(q.RecordTimed())(t)
		testutil.WantErrors(t, device.ErrInvalid, map[string]error{"pending": testutil.ErrOf(end.Since(start)), "untimed": testutil.ErrOf(untimed.Since(start))})
		soon(release)
		testutil.Check(t, end.Wait(t.Context()))
		if elapsed := testutil.Must(end.Since(start))(t); elapsed < moment/2 || elapsed > 2*time.Since(began) {
			t.Errorf("a hold of %v, within %v, measured %v", moment, time.Since(began), elapsed)
		}
	})
}

func TestWaitersHoldNoThreads(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q, idle := newQueue(t, dev), newQueue(t, dev)
		m := holding(t, q, device.Pinned, []byte{0})
		release := devicetest.Hold(t, q)
		testutil.Check(t, q.Fill(m, []byte{1}))
		threads := pprof.Lookup("threadcreate").Count()
		var waiters sync.WaitGroup
		for range 2000 {
			waiters.Go(func() {
				if err := q.Sync(t.Context()); err != nil || m.Bytes()[0] != 1 {
					t.Errorf("woke early: %v", err)
				}
			})
		}
		time.Sleep(5 * moment)
		testutil.Check(t, idle.Sync(t.Context()))
		if made := pprof.Lookup("threadcreate").Count() - threads; made > dev.Info().Processors+100 {
			t.Errorf("2,000 waiters made %d threads", made)
		}
		release()
		waiters.Wait()
	})
}

func TestCloseUnderAWaiter(t *testing.T) {
	each(t, func(t *testing.T, dev *device.Device) {
		q := newQueue(t, dev)
		release := devicetest.Hold(t, q)
		first, second := testutil.Must(q.Record())(t), testutil.Must(q.Record())(t)
		soon(func() { _ = first.Close() })
		testutil.WantErrors(t, device.ErrClosed, map[string]error{"wait": first.Wait(t.Context())})

		woke := make(chan error, 1)
		go func() { woke <- second.Wait(t.Context()) }()
		soon(func() {
			if len(woke) > 0 {
				t.Error("closing the device woke a waiter while the work still ran")
			}
			release()
		})
		testutil.Check(t, dev.Close())
		if err := <-woke; err != nil && !errors.Is(err, device.ErrClosed) {
			t.Error(err)
		}
	})
}

// BenchmarkWait reports how long a fill takes from the call to the waiter's waking.
func BenchmarkWait(b *testing.B) {
	for _, driver := range devicetest.Drivers {
		b.Run(driver, func(b *testing.B) {
			dev := devicetest.Open(b, driver)
			q, m := newQueue(b, dev), testutil.Must(dev.Alloc(device.Local, 64))(b)
			for b.Loop() {
				testutil.Check(b, errors.Join(q.Fill(m, []byte{1}), q.Sync(b.Context())))
			}
		})
	}
}
