package transfertest

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func ended(request *transfer.Request) bool {
	select {
	case <-request.Done():
		return true
	default:
		return false
	}
}

func flush(r *rig) {
	const count, size = 64, 32 << 10
	local, remote := r.pair(count * size)
	second := r.connect(r.there.address, r.setup.Path)
	for name, c := range map[string]struct {
		flush     func(context.Context) *transfer.Request
		endpoints []*transfer.Endpoint
	}{
		"endpoint": {r.endpoint.Flush, []*transfer.Endpoint{r.endpoint}},
		"agent":    {r.agent.Flush, []*transfer.Endpoint{r.endpoint, second}},
	} {
		r.within(name, func() {
			r.check(c.flush(r.ctx).Wait(r.ctx))
			remote.fill(remoteSeed)
			var requests []*transfer.Request
			for i := range int64(count) {
				e := c.endpoints[int(i)%len(c.endpoints)]
				requests = append(requests, e.Put(r.ctx, local.Span(i*size, size), remote.Span(i*size, size), quietly))
			}
			r.check(c.flush(r.ctx).Wait(r.ctx))
			for i, request := range requests {
				if !ended(request) {
					r.Fatalf("the flush ended before request %d", i)
				}
			}
			remote.holds(localSeed)

			// A failure is reported once, even if it was waited for and a success came after it.
			last := c.endpoints[len(c.endpoints)-1]
			r.fails(last.Put(r.ctx, local.Span(0, 1), remote.Span(-1, 1), quietly).Wait(r.ctx), transfer.ErrInvalid)
			last.Put(r.ctx, local.all(), remote.all(), quietly)
			r.fails(c.flush(r.ctx).Wait(r.ctx), transfer.ErrInvalid)
			r.check(c.flush(r.ctx).Wait(r.ctx))
		})
	}
	r.there.must(deregister{Block: remote.id})
	second.Get(r.ctx, local.all(), remote.all(), quietly)
	r.check(r.endpoint.Flush(r.ctx).Wait(r.ctx))
	r.fails(second.Flush(r.ctx).Wait(r.ctx), transfer.ErrStale)
}

// flushWaits holds a request back, on every path, by its notification to a stopped target.
func flushWaits(r *rig) {
	local, remote := r.pair(4096)
	r.check(r.put(local.all(), remote.all()))
	r.there.stop()
	held := r.endpoint.Put(r.ctx, local.all(), remote.all(), transfer.PostOptions{Notify: []byte("held")})
	patient := r.agent.Flush(r.ctx)
	r.fails(r.endpoint.Flush(r.briefly()).Wait(r.ctx), context.DeadlineExceeded)
	if ended(held) || ended(patient) {
		r.Fatal("a request or its flush ended while the target was stopped")
	}
	r.fails(r.put(local.all(), remote.Span(1, 0)), transfer.ErrInvalid)
	r.there.resume()
	r.check(patient.Wait(r.ctx)) // The failure came after it.
	r.check(held.Wait(r.ctx))
	r.fails(r.endpoint.Flush(r.ctx).Wait(r.ctx), transfer.ErrInvalid)
}

func notifications(r *rig) {
	local, remote := r.pair(4096)
	list := r.prepare(spans(local.all()), spans(remote.all()))
	posts := []func(transfer.PostOptions) *transfer.Request{
		func(o transfer.PostOptions) *transfer.Request { return r.endpoint.Notify(r.ctx, o.Notify) },
		func(o transfer.PostOptions) *transfer.Request {
			return r.endpoint.Put(r.ctx, local.all(), remote.all(), o)
		},
		func(o transfer.PostOptions) *transfer.Request {
			return r.endpoint.Get(r.ctx, local.all(), remote.all(), o)
		},
		func(o transfer.PostOptions) *transfer.Request { return list.Put(r.ctx, wholeList, o) },
		func(o transfer.PostOptions) *transfer.Request {
			return r.endpoint.Put(r.ctx, local.Span(0, 0), remote.Span(0, 0), o)
		},
	}
	for i, post := range posts {
		for _, size := range []int64{0, 5, transfer.MaxNotificationBytes} {
			data := bytes.Clone(pattern(i, size))
			request := post(transfer.PostOptions{Notify: data})
			clear(data)
			r.check(request.Wait(r.ctx))
			// It is in the queue by now, so polling finds it.
			if got := r.there.must(receive{Poll: true}); got.Text != "initiator" || !bytes.Equal(got.Data, pattern(i, size)) {
				r.Errorf("post %d of %d bytes: received %d other bytes from %q", i, size, len(got.Data), got.Text)
			}
		}
		remote.fill(remoteSeed)
		r.fails(post(transfer.PostOptions{Notify: make([]byte, transfer.MaxNotificationBytes+1)}).Wait(r.ctx), transfer.ErrLimit)
		remote.holds(remoteSeed)
	}
	r.check(r.put(local.all(), remote.all()))
	r.hasNoNotification()
}

func notificationsFollowData(r *rig) {
	sizes := []int64{1, 8, 4096, 70_000, 3, 300_000, 1000, 1 << 20, 64, 17, 9000}
	var total int64
	for _, size := range sizes {
		total += size
	}
	local, remote := r.pair(total + 100)
	for round := range 10 {
		var target errgroup.Group
		target.Go(func() error {
			_, err := r.there.do(checkOnNotice{remote.id, len(sizes)})
			return err
		})
		// Each round puts other bytes in each place.
		from, to := int64(round), int64(0)
		for _, size := range sizes {
			told := testutil.Must(binary.Append(nil, binary.LittleEndian, notice{to, size, localSeed + from}))(r.T)
			r.endpoint.Put(r.ctx, local.Span(from, size), remote.Span(to, size), transfer.PostOptions{Notify: told})
			to += size
			from++
		}
		r.check(errors.Join(r.endpoint.Flush(r.ctx).Wait(r.ctx), target.Wait()))
	}
}

// closesOnceNotified is how a handoff ends. The initiator must still learn that it went well.
func closesOnceNotified(r *rig) {
	for range 10 {
		local, remote := r.pair(4096)
		var target errgroup.Group
		target.Go(func() error {
			_, err := r.there.do(receive{Close: true})
			return err
		})
		err := r.endpoint.Put(r.ctx, local.all(), remote.all(), transfer.PostOptions{Notify: []byte("done")}).Wait(r.ctx)
		r.check(errors.Join(err, target.Wait()))
		r.there.must(finish{})
		r.there.start()
		r.endpoint = r.connect(r.there.address, r.setup.Path)
	}
}

func cancelOne(r *rig) {
	const size = 1 << 20
	local, remote := r.pair(2 * size)
	over, cancel := context.WithCancelCause(r.ctx)
	cause := errors.New("the caller's own reason")
	cancel(cause)
	r.fails(r.endpoint.Put(over, local.all(), remote.all(), quietly).Wait(r.ctx), cause)
	r.fails(r.endpoint.FetchAdd(over, remote.Key, 0, 1).Wait(r.ctx), cause)
	remote.holds(remoteSeed)

	allowed := []error{nil}
	if r.setup.CancelsOthers {
		allowed = append(allowed, transfer.ErrUnreachable)
	}
	for round := range 10 {
		local.fill(localSeed)
		doomed := r.endpoint.Get(r.ctx, local.Span(size, size), remote.Span(size, size), quietly)
		other := r.endpoint.Get(r.ctx, local.Span(0, size), remote.Span(0, size), quietly)
		if round%2 == 1 {
			pause()
		}
		doomed.Cancel()
		r.fails(doomed.Wait(r.ctx), append(allowed, context.Canceled)...)
		err := other.Wait(r.ctx)
		if r.fails(err, allowed...); err == nil {
			local.startsWith(pattern(remoteSeed, size))
		}
		other.Cancel()
		if again := other.Wait(over); !errors.Is(again, err) {
			r.Errorf("a request that ended with %v later says %v", err, again)
		}
	}
	r.works()
}
