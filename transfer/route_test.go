package transfer_test

import (
	"context"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	areas "github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A lapsing path loses its connection between a grant and its use, and so finds the ticket void.
type lapsing struct{}

type lapsingLink struct {
	transport.Link
	peer transport.Peer
}

func (lapsing) Name() string                            { return "lapsing" }
func (lapsing) Close() error                            { return nil }
func (lapsing) Ticket() []byte                          { return nil }
func (lapsing) Withdraw(context.Context, bool) error    { return nil }
func (lapsing) Link(peer transport.Peer) transport.Link { return lapsingLink{peer: peer} }
func (lapsingLink) Close()                              {}

func (l lapsing) Grant(context.Context, transport.Peer, *areas.Area) (transport.Grant, error) {
	return l, nil
}

func (l lapsingLink) Attach(context.Context, areas.Description, []byte) (transport.Remote, error) {
	l.peer.Break(fault.ErrUnreachable)
	return nil, fault.ErrNoPath
}

func TestALostConnectionIsNotBlamedOnThePath(t *testing.T) {
	plugin := transport.Plug(func(transport.Env) (transport.Transport, error) { return lapsing{}, nil })
	agent := newAgent(t, transfer.Options{Transports: []transfer.Transport{plugin}})
	key := register(t, agent, make([]byte, 8)).Key
	testutil.WantOneOf(t, testutil.ErrOf(connect(t, agent, agent.Address(), "lapsing").Route(t.Context(), key, key)), transfer.ErrUnreachable)
}
