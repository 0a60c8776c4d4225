package transfer

import (
	"errors"
	"testing"

	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/internal/testutil"
)

// The requests are admitted and never started. Real ones would wait in a goroutine each, which the race detector can hardly bear.
func TestTheLimitOfRequests(t *testing.T) {
	ctx, agent := t.Context(), testutil.Must(NewAgent(Options{Timeout: 1 << 62}))(t)
	endpoint := testutil.Must(agent.Connect(ctx, agent.Address(), EndpointOptions{}))(t)
	held := make([]*Request, limit.Requests)
	for i := range held {
		held[i] = endpoint.newRequest(ctx, "hold")
		testutil.Check(t, held[i].admit(true, nil))
	}
	if err := endpoint.Notify(ctx, nil).Wait(ctx); !errors.Is(err, ErrLimit) {
		t.Errorf("one more gives %v, want %v", err, ErrLimit)
	}
	held[0].finish(nil)
	testutil.Check(t, endpoint.Notify(ctx, nil).Wait(ctx))
	for _, r := range held[1:] {
		r.finish(nil)
	}
	testutil.Check(t, agent.Close(ctx))
}
