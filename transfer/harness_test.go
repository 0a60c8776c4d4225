package transfer_test

import (
	"context"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func newAgent(t testing.TB, opts transfer.Options) *transfer.Agent {
	t.Helper()
	agent := testutil.Must(transfer.NewAgent(opts))(t)
	t.Cleanup(func() { testutil.Check(t, agent.Close(context.Background())) })
	return agent
}

func connect(t testing.TB, from *transfer.Agent, to transfer.Address, path transfer.Path) *transfer.Endpoint {
	t.Helper()
	return testutil.Must(from.Connect(t.Context(), to, transfer.EndpointOptions{Path: path}))(t)
}

// register returns the whole of b as a span.
func register(t testing.TB, agent *transfer.Agent, b []byte) transfer.Span {
	t.Helper()
	return testutil.Must(agent.RegisterBytes(b, transfer.ReadWrite))(t).Span(0, int64(len(b)))
}
