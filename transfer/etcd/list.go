package etcd

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/transfer"
)

// List returns a group's members in the order of their names, without joining it. It gives up after 5 seconds.
func List(ctx context.Context, opts Options) ([]Member, error) {
	if err := opts.complete(); err != nil {
		return nil, fmt.Errorf("%w: etcd: %w", transfer.ErrInvalid, err)
	}
	g := &Group{opts: opts, roster: roster{prefix: opts.Prefix, log: opts.Logger, entries: map[string]entry{}}}
	ctx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	client, err := g.dial(ctx)
	if err == nil {
		defer client.Close()
		_, err = g.list(ctx, client)
	}
	if err != nil {
		return nil, g.explain(err)
	}
	members, _ := g.roster.members("")
	return members, nil
}
