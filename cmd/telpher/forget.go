package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/telpher-io/telpher/kvcache"
)

type forgetCommand struct {
	ServerFlag
	SelectionFlags
	Expired  bool `help:"Only what has expired, from the shared directory and the bucket."`
	ThisHost bool `help:"Leave other hosts' RAM and directories out, as when this runs on each."`
}

func (c *forgetCommand) Run(ctx context.Context, out *output) error {
	of, err := c.selection(c.Expired && !c.All)
	if err != nil {
		return err
	}
	return c.use(ctx, func(cache *kvcache.Cache) error {
		if err := c.checkTenant(ctx, cache, of); err != nil {
			return err
		}
		erased, failure := cache.Forget(ctx, kvcache.Erasure{Selection: of, All: c.All && !c.Expired, Expired: c.Expired, ThisHost: c.ThisHost})
		switch {
		case errors.Is(failure, kvcache.ErrInvalid):
			return failure
		case failure != nil && len(erased.Unreached) == 0:
			return fmt.Errorf("the erasure may not be complete, so repeat it: %w", failure)
		case failure == nil && erased.Chunks == 0 && !c.All && !c.Expired:
			fmt.Fprintln(os.Stderr, "telpher: no chunk had that name. `telpher status` lists the models and tenants.")
		}
		return cmp.Or(failure, out.report(erased, func(w io.Writer) {
			fmt.Fprintf(w, "chunks forgotten\t%d\nspace freed\t%v\n", erased.Chunks, byteSize(erased.Bytes))
			if erased.Peers > 0 {
				fmt.Fprintf(w, "peers reached\t%d\n", erased.Peers)
			}
			if erased.Format1Chunks > 0 {
				fmt.Fprintf(w, "Chunks of format 1 name no tenant, and %d remain. --tenant tag:none removes all chunks without one.\n", erased.Format1Chunks)
			}
		}))
	})
}
