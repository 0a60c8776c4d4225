package transfer_test

import (
	"testing"

	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func TestTheLimitOfRegions(t *testing.T) {
	agent, b := newAgent(t, transfer.Options{}), make([]byte, 1)
	var last *transfer.Region
	for range limit.Regions {
		last = testutil.Must(agent.RegisterBytes(b, transfer.ReadOnly))(t)
	}
	testutil.WantOneOf(t, testutil.ErrOf(agent.RegisterBytes(b, transfer.ReadOnly)), transfer.ErrLimit)
	testutil.WantOneOf(t, testutil.ErrOf(agent.Alloc(t.Context(), 1, transfer.ReadOnly)), transfer.ErrLimit)
	testutil.Check(t, last.Close(t.Context()))
	register(t, agent, b)
}

func TestTheLimitOfDescriptors(t *testing.T) {
	const most = limit.Descriptors
	ctx, agent := t.Context(), newAgent(t, transfer.Options{})
	endpoint := connect(t, agent, agent.Address(), "")
	from, to := make([]byte, most+1), make([]byte, most+1)
	from[most-1], from[most] = 1, 1
	local, remote := register(t, agent, from).Key, register(t, agent, to).Key
	bytes := func(count int) transfer.Span { return local.Span(0, 1).Strided(count, 1) }

	testutil.WantOneOf(t, endpoint.Put(ctx, bytes(most+1), remote.Span(0, most+1), transfer.PostOptions{}).Wait(ctx), transfer.ErrLimit)
	testutil.WantOneOf(t, endpoint.Put(ctx, local.Span(0, 0).Strided(1<<62, 0), remote.Span(0, 0), transfer.PostOptions{}).Wait(ctx), transfer.ErrLimit)
	testutil.WantOneOf(t, testutil.ErrOf(endpoint.Prepare(ctx, []transfer.Span{bytes(most), bytes(1)}, nil)), transfer.ErrLimit)
	list := testutil.Must(endpoint.Prepare(ctx, []transfer.Span{bytes(1)}, []transfer.Span{remote.Span(0, most+1)}))(t)
	testutil.WantOneOf(t, list.Put(ctx, transfer.Selection{Local: make([]int, most+1)}, transfer.PostOptions{}).Wait(ctx), transfer.ErrLimit)

	testutil.Check(t, endpoint.Put(ctx, bytes(most), remote.Span(0, most), transfer.PostOptions{}).Wait(ctx))
	if to[most-1] != 1 || to[most] != 0 {
		t.Errorf("the last bytes are %v, want [1 0]", to[most-1:])
	}
}

func TestTheLimitsOfQueuedNotifications(t *testing.T) {
	for size, room := range map[int]int{1: limit.Notifications, transfer.MaxNotificationBytes: 64 << 20 / transfer.MaxNotificationBytes} {
		ctx, agent := t.Context(), newAgent(t, transfer.Options{})
		endpoint, data := connect(t, agent, agent.Address(), ""), make([]byte, size)
		for i := range room {
			if endpoint.Notify(ctx, data); (i+1)%128 == 0 {
				testutil.Check(t, endpoint.Flush(ctx).Wait(ctx))
			}
		}
		testutil.WantOneOf(t, endpoint.Notify(ctx, data).Wait(ctx), transfer.ErrLimit)
		testutil.Must(agent.Receive(ctx))(t)
		testutil.Check(t, endpoint.Notify(ctx, data).Wait(ctx))

		// Closing loses none that was confirmed.
		testutil.Check(t, agent.Close(ctx))
		for range room {
			testutil.Must(agent.Receive(ctx))(t)
		}
		testutil.WantOneOf(t, testutil.ErrOf(agent.Receive(ctx)), transfer.ErrClosed)
	}
}
