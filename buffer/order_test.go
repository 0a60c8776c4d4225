package buffer_test

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
)

func soon(t *testing.T) context.Context { return testutil.Within(t, 20*time.Millisecond) }

func TestAMigrationFollowsItsWriterAndPrecedesTheNext(t *testing.T) {
	r := onHost(t)
	b, got := r.holding(r.a, []byte{1, 1}), make([]byte, 1)
	first, second := testutil.Must(b.Sub(0, 1, 0))(t), testutil.Must(b.Sub(1, 1, 0))(t)
	_, releaseWriter := r.hold(r.a)
	_, releaseReader := r.hold(r.b)
	r.add(r.a, first, 1)
	read := testutil.Must(r.b.Read(r.ctx, got, first, 0, async))(t)
	other := r.newQueue(r.a.device)
	r.want(other, second, []byte{1}) // other bytes do not wait
	overwrite := testutil.Must(other.Fill(r.ctx, b, 0, 2, []byte{9}, async))(t)
	releaseWriter()
	testutil.WantError(t, overwrite.Wait(soon(t)), context.DeadlineExceeded)
	releaseReader()
	testutil.Check(t, read.Wait(r.ctx))
	testutil.WantBytes(t, got, []byte{2})
	r.want(r.b, b, []byte{9, 9})
}

func TestNothingWaitsBehindAnUnrelatedKernel(t *testing.T) {
	r := onHost(t)
	b := r.holding(r.a, []byte{1})
	fill := testutil.Must(r.a.Fill(r.ctx, b, 0, 1, []byte{2}, async))(t)
	held, _ := r.hold(r.a)
	testutil.Check(t, fill.Wait(r.ctx))
	r.want(r.b, b, []byte{2})
	wantPending(t, held)
}

func TestAFullQueueWaitsOnlyAsLongAsItsContext(t *testing.T) {
	r := onHost(t)
	held, release := r.hold(r.a)
	for range 4096 {
		testutil.Must(r.b.Barrier(r.ctx, after(held)))(t)
	}
	testutil.WantError(t, testutil.ErrOf(r.b.Barrier(soon(t), async)), context.DeadlineExceeded)
	release()
	testutil.Must(r.b.Barrier(r.ctx, blocking))(t)
}

func TestABlockingCallThatGivesUpLeavesTheSliceAlone(t *testing.T) {
	r := onHost(t)
	b, got := r.holding(r.a, []byte{1}), []byte{7}
	_, release := r.hold(r.a)
	testutil.WantError(t, testutil.ErrOf(r.a.Read(soon(t), got, b, 0, blocking)), context.DeadlineExceeded)
	testutil.WantError(t, testutil.ErrOf(r.a.Write(soon(t), b, 0, got, blocking)), context.DeadlineExceeded)
	_, _, err := r.a.Map(soon(t), b, 0, 1, buffer.MapWrite, blocking)
	testutil.WantError(t, err, context.DeadlineExceeded)
	release()
	testutil.Check(t, r.a.Sync(r.ctx))
	testutil.WantBytes(t, got, []byte{7})
	r.want(r.b, b, []byte{1})
}

func TestReleaseWithWorkPending(t *testing.T) {
	r := onHost(t)
	b, got := r.holding(r.a, []byte{1, 2}), make([]byte, 2)
	sub := testutil.Must(b.Sub(1, 1, 0))(t)
	_, release := r.hold(r.b)
	r.add(r.b, b, 1)
	read := testutil.Must(r.a.Read(r.ctx, got, b, 0, async))(t)
	testutil.Check(t, b.Retain())
	testutil.Check(t, b.Release())
	testutil.Check(t, b.Release())
	release()
	testutil.Check(t, read.Wait(r.ctx))
	testutil.WantBytes(t, got, []byte{2, 3})

	_, release = r.hold(r.b)
	m, mapped, err := r.b.Map(r.ctx, sub, 0, 1, buffer.MapRead, async)
	testutil.Check(t, err)
	testutil.Check(t, sub.Release())
	release()
	testutil.Check(t, mapped.Wait(r.ctx))
	wantPending(t, b.Freed())
	testutil.WantBytes(t, m.Bytes(), []byte{3})
	testutil.Must(r.a.Unmap(r.ctx, m, async))(t)
	testutil.Check(t, b.Freed().Wait(r.ctx))
}

func TestCloseFreesWhatIsLeft(t *testing.T) {
	r := onHost(t)
	b := r.holding(r.a, []byte{1, 2})
	m, _, err := r.b.Map(r.ctx, b, 0, 1, buffer.MapWrite, async)
	testutil.Check(t, err)
	last := r.add(r.a, testutil.Must(b.Sub(1, 1, 0))(t), 1)
	testutil.Check(t, r.Close()) // the allocators would report a leak
	testutil.Equal(t, "the last operation has ended", testutil.Must(last.Done())(t), true)
	testutil.WantError(t, testutil.ErrOf(r.a.Unmap(r.ctx, m, async)), device.ErrClosed)
	testutil.WantError(t, testutil.ErrOf(r.NewBuffer(1, buffer.Options{Pinned: true})), device.ErrClosed)
	testutil.WantError(t, testutil.ErrOf(r.NewQueue(r.a.device, buffer.QueueOptions{})), device.ErrClosed)
	testutil.WantError(t, b.Release(), buffer.ErrReleased)
	testutil.WantBytes(t, m.Bytes(), nil)
}

func TestCloseWhileOthersWork(t *testing.T) {
	for range 20 {
		r := onHost(t)
		b := r.holding(r.a, []byte{0})
		var working, begun sync.WaitGroup
		for _, q := range r.queues {
			begun.Add(1)
			working.Go(func() {
				err := churn(r, q, b)
				for begun.Done(); err == nil; {
					err = churn(r, q, b)
				}
				if !errors.Is(err, device.ErrClosed) {
					t.Error(err)
				}
			})
		}
		begun.Wait()
		testutil.Check(t, r.Close())
		working.Wait()
	}
}

// churn makes, fills, maps and releases a buffer, and waits for none of it.
func churn(r *rig, q *station, shared *buffer.Buffer) error {
	b, err := r.NewBuffer(1, buffer.Options{})
	if err != nil {
		return err
	}
	_, mixErr := r.mix(q, shared, shared, 1, 1, async)
	_, copyErr := q.Copy(r.ctx, b, 0, shared, 0, 1, async)
	m, _, err := q.Map(r.ctx, b, 0, 1, buffer.MapWrite, async)
	if err == nil {
		_, err = q.Unmap(r.ctx, m, async)
	}
	return cmp.Or(mixErr, copyErr, err, b.Release())
}
