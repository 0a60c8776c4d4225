package kvcache

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/client"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seam"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// A Cache is an open cache, with any number of namespaces.
type Cache struct {
	client *client.Client
	// owner is nil when a server has it.
	owner   *owner.Owner
	timeout time.Duration
	closing sync.Once
}

// Open opens a cache. ctx bounds only the opening. What the directories hold can
// be looked up at once, while they are indexed in the background.
func Open(ctx context.Context, opts Options) (*Cache, error) {
	if err := opts.complete(); err != nil {
		return nil, err
	}
	hooks := seam.From(ctx)
	c := &Cache{timeout: opts.Timeout}
	config := client.Config{Timeout: opts.Timeout, Log: opts.Logger, Mapped: hooks.Arena}
	if opts.Server != "" {
		config.Redial = func(ctx context.Context) (proto.Session, error) { return socket.Dial(ctx, opts.Server) }
		first, err := config.Redial(ctx)
		if err != nil && (!opts.ServerMayBeDown || !errors.Is(err, ErrUnavailable)) {
			return nil, err
		}
		c.client = client.New(config, first, err)
		return c, nil
	}

	tiers := opts.ownerConfig()
	tiers.Log, tiers.System, tiers.Stall = opts.Logger, hooks.System, hooks.Stall
	var err error
	if c.owner, err = owner.Open(ctx, tiers); err != nil {
		return nil, err
	}
	c.client = client.New(config, c.owner.Connect(), nil)
	return c, nil
}

// Flush waits until the stores submitted so far have ended, and are in every tier that takes writes.
// It returns an error, with the first cause, if any chunk that this Cache stored
// since the last Flush could not be written: a full disk is reported here.
func (c *Cache) Flush(ctx context.Context) error {
	if c.zero() {
		return errNoCache
	}
	return c.client.Flush(ctx)
}

// Close flushes until ctx ends, cancels what still runs, and releases everything,
// its workers included. It reports what Flush would. Close the devices afterwards.
// Later calls do nothing, nor does one on the nil that a failed Open returns.
func (c *Cache) Close(ctx context.Context) (err error) {
	if c.zero() {
		return nil
	}
	c.closing.Do(func() {
		if _, bounded := ctx.Deadline(); !bounded {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, c.timeout)
			defer cancel()
		}
		err = c.client.Close(ctx)
		if c.owner != nil {
			err = cmp.Or(err, c.owner.Close(ctx))
		}
	})
	return err
}
