package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/telpher-io/telpher/kvcache"
)

type pinCommand struct {
	KeyedFlags
	For    time.Duration `nonzero:"" xor:"time" required:"" placeholder:"TIME" help:"How long to keep what this host has of them now, such as 24h or 7d."`
	Until  time.Time     `xor:"time" required:"" placeholder:"DATE" help:"Until when, such as 2030-01-31 in this host's zone, or 2030-01-31T18:00:00Z."`
	Remove bool          `xor:"time" required:"" help:"End their pins."`
}

func (c *pinCommand) Run(ctx context.Context, out *output) error {
	of, err := c.selection()
	if err != nil {
		return err
	}
	duration, verb := c.For, "pinned"
	if c.Remove {
		verb = "unpinned"
	} else if duration = cmp.Or(duration, time.Until(c.Until)); duration <= 0 {
		return usagef("that time has passed: --remove ends pins")
	}
	return c.use(ctx, func(cache *kvcache.Cache) error {
		if err := c.checkTenant(ctx, cache, of); err != nil {
			return err
		}
		tally, err := cache.Pin(ctx, of, duration)
		if err != nil {
			return err
		} else if tally.Chunks == 0 && !c.Remove {
			return errors.New("this host has none of those chunks: `telpher status` lists what it has, and `telpher prefetch` gets more")
		}
		return out.report(tally, func(w io.Writer) {
			fmt.Fprintf(w, "chunks %s\t%d\nsize\t%v\n", verb, tally.Chunks, byteSize(tally.Bytes))
		})
	})
}

type prefetchCommand struct{ KeyedFlags }

func (c *prefetchCommand) Run(ctx context.Context, out *output) error {
	of, err := c.selection()
	if err != nil {
		return err
	}
	return c.use(ctx, func(cache *kvcache.Cache) error {
		if err := c.checkTenant(ctx, cache, of); err != nil {
			return err
		}
		tally, failure := cache.Prefetch(ctx, of)
		if errors.Is(failure, kvcache.ErrInvalid) {
			return failure
		} else if failure == nil && tally == (kvcache.Tally{}) {
			fmt.Fprintln(os.Stderr, "telpher: no tier has such a chunk. `telpher status` lists the models and tenants.")
		}
		return cmp.Or(failure, out.report(tally, func(w io.Writer) {
			fmt.Fprintf(w, "chunks in RAM\t%d\nsize\t%v\n", tally.Chunks, byteSize(tally.Bytes))
			if tally.Absent > 0 {
				fmt.Fprintf(w, "not to be had\t%d\n", tally.Absent)
			}
			if tally.Full {
				fmt.Fprintln(w, "There are more, which do not fit the RAM or their tenant's quota.")
			}
		}))
	})
}
