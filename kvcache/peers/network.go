package peers

import (
	"cmp"
	"context"

	"github.com/telpher-io/telpher/transfer"
)

// A network is what a node needs of a transfer.Agent, so that a simulation can stand in for that.
type network interface {
	Address() transfer.Address
	Receive(ctx context.Context) (transfer.Notification, error)
	Close(ctx context.Context) error
	// expose lets peers read memory.
	expose(memory []byte) (transfer.Key, error)
	dial(ctx context.Context, to transfer.Address) (link, error)
}

// A link leads to one peer, and reconnects by itself. Its calls return only when nothing touches their memory any more.
type link interface {
	notify(ctx context.Context, data []byte) error
	get(ctx context.Context, runs []run) error
	Close() error
}

type agentNetwork struct {
	*transfer.Agent
	path transfer.Path
}

func (a agentNetwork) expose(memory []byte) (transfer.Key, error) {
	region, err := a.RegisterBytes(memory, transfer.ReadOnly)
	if err != nil {
		return transfer.Key{}, err
	}
	return region.Key(), nil
}

func (a agentNetwork) dial(ctx context.Context, to transfer.Address) (link, error) {
	e, err := a.Connect(ctx, to, transfer.EndpointOptions{Path: a.path})
	if err != nil {
		return nil, err
	}
	return endpointLink{e}, nil
}

type endpointLink struct{ *transfer.Endpoint }

func (e endpointLink) notify(ctx context.Context, data []byte) error {
	return await(ctx, e.Notify(ctx, data))
}

func (e endpointLink) get(ctx context.Context, runs []run) (err error) {
	requests := make([]*transfer.Request, len(runs))
	for i, r := range runs {
		requests[i] = e.Get(ctx, r.local, r.remote, transfer.PostOptions{})
	}
	for _, request := range requests {
		err = cmp.Or(err, await(ctx, request))
	}
	return err
}

// await does not poll as Wait does, which would cost a core for each of many requests.
func await(ctx context.Context, request *transfer.Request) error {
	<-request.Done()
	return request.Wait(ctx)
}
