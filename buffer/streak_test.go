package buffer_test

import (
	"errors"
	"testing"

	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func eachBesideTheHost(t *testing.T, test func(*testing.T, *rig)) {
	for _, names := range []string{"host+host:1", "cuda+host"} {
		t.Run(names, func(t *testing.T) { test(t, newRig(t, names, buffer.ContextOptions{})) })
	}
}

// backToBack has all that enqueue gives to r.a waiting before any of it starts.
func (r *rig) backToBack(enqueue func()) {
	held, release := r.hold(r.b)
	defer release()
	testutil.Must(r.a.Barrier(r.ctx, after(held)))(r.t)
	enqueue()
}

func (r *rig) count(b *buffer.Buffer, times int) (events []*buffer.Event) {
	for range times {
		events = append(events, r.add(r.a, b, 1))
	}
	return events
}

func TestAKernelEndsThoughTheNextInItsStreakDoesNot(t *testing.T) {
	eachBesideTheHost(t, func(t *testing.T, r *rig) {
		for _, before := range []int{1, 62, 63, 64, 200} {
			b, other := r.holding(r.a, []byte{0}), r.holding(r.a, []byte{0})
			r.want(r.b, b, []byte{0}) // so that nothing is allocated under the hold
			kernel, args, release := devicetest.HoldKernel(t, r.a.device)
			var early, late []*buffer.Event
			var held *buffer.Event
			r.backToBack(func() {
				early = r.count(b, before)
				held = testutil.Must(r.a.Launch(r.ctx, kernel, device.Grid{Blocks: 1}, async, args...))(t)
				late = r.count(other, 100)
			})
			testutil.Check(t, early[before-1].Wait(r.ctx))
			r.want(r.b, b, []byte{byte(before)})
			wantPending(t, held)
			wantPending(t, late[0])
			release()
			r.want(r.b, other, []byte{100})
		}
	})
}

func TestACrashWithinAStreakIsItsKernels(t *testing.T) {
	for _, before := range []int{1, 30, 63, 64, 100} {
		r := onHost(t)
		b := r.holding(r.a, []byte{0})
		var early, late []*buffer.Event
		var crashed *buffer.Event
		r.backToBack(func() {
			early = r.count(b, before)
			crashed = r.call(r.a, func([]any) error { return errCrash })
			late = r.count(b, 100)
		})
		for _, event := range early {
			testutil.Check(t, event.Wait(r.ctx))
		}
		if err := crashed.Wait(r.ctx); !errors.Is(err, errCrash) || errors.Is(err, buffer.ErrDependency) {
			t.Errorf("the crash after %d kernels gave %v", before, err)
		}
		for _, event := range late {
			wantDependencyError(t, event.Wait(r.ctx), errCrash)
		}
		r.want(r.b, b, []byte{byte(before)})
	}
}

func TestADeviceMayCloseWithinAStreak(t *testing.T) {
	eachBesideTheHost(t, func(t *testing.T, r *rig) {
		b := r.holding(r.a, []byte{0})
		var events []*buffer.Event
		r.backToBack(func() { events = r.count(b, 4000) })
		testutil.Check(t, errors.Join(events[0].Wait(r.ctx), r.a.device.Close()))
		for _, event := range events {
			if err := event.Wait(r.ctx); err != nil {
				testutil.WantError(t, err, device.ErrClosed)
			}
		}
	})
}
