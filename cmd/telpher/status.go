package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/kvcache"
)

// shownTenants bounds those in the text. The JSON has more.
const shownTenants = 20

type statusCommand struct {
	ServerFlag
	Watch    bool          `help:"Show it afresh until Ctrl-C. With --json, print one document after another."`
	Interval time.Duration `default:"1s" nonzero:"" placeholder:"TIME" help:"Time between two looks of --watch. Default: ${default}."`
}

func (c *statusCommand) Run(ctx context.Context, out *output) error {
	if c.Interval < 0 {
		return usagef("--interval: %v is negative", c.Interval)
	}
	_, noTerminal := unix.IoctlGetTermios(unix.Stdout, unix.TCGETS)
	return c.use(ctx, func(cache *kvcache.Cache) error {
		for {
			status, err := cache.Status(ctx)
			if c.Watch && !out.json && noTerminal == nil {
				fmt.Fprint(out.stdout, "\x1b[H\x1b[2J")
			}
			if err == nil {
				err = out.report(status, func(w io.Writer) { describeStatus(w, &status) })
			} else if c.Watch && ctx.Err() == nil {
				// The server may be back in a moment.
				fmt.Fprintf(os.Stderr, "telpher: %v\n", err)
				err = nil
			}
			if !c.Watch || err != nil && ctx.Err() == nil {
				return err
			}
			select {
			case <-time.After(c.Interval):
			case <-ctx.Done():
				return nil
			}
		}
	})
}

func describeStatus(w io.Writer, s *kvcache.Status) {
	fmt.Fprintf(w, "telpher %s, up for %v. Clients: %d.\n\ntier\tstate\tused\tof\tpath\n", asText(s.Version), seconds(s.UptimeSeconds), s.Clients)
	for _, t := range s.Tiers {
		fmt.Fprintf(w, "%s\t%s\t%s\t%s\t%s\n", t.Tier, t.State, sizeOrDash(t.Bytes), sizeOrDash(t.CapacityBytes), asText(cmp.Or(t.Path, "-")))
	}
	for _, t := range s.Tiers {
		switch t.Tier {
		case proto.Peer.String():
			fmt.Fprintf(w, "Peers that this host knows of: %d.\n", t.Members)
		case proto.Shared.String():
			fmt.Fprintf(w, "Owners of the shared directory: %d.\n", t.Members)
		}
		if t.Problem != "" {
			fmt.Fprintf(w, "%s: %s\n", t.Tier, asText(t.Problem))
		}
	}
	const columns = "chunks\tin RAM\ton disk\tratio\thit rate\ttime saved"
	fmt.Fprintf(w, "\nmodel\t%s\tidentities\n", columns)
	for _, m := range s.Models {
		fmt.Fprintf(w, "%s\t%s\t%s\n", asText(m.Model), describeUsage(m.Usage), strings.Join(m.Identities, " "))
	}
	fmt.Fprintf(w, "\ntenant\t%s\tpinned\tRAM quota\tdisk quota\tTTL\tlabel\n", columns)
	for _, t := range s.Tenants[:min(len(s.Tenants), shownTenants)] {
		fmt.Fprintf(w, "%s%s\t%s\t%s\t%s\t%s\t%s\t%s\n", tagPrefix, t.Tenant, describeUsage(t.Usage), sizeOrDash(t.PinnedBytes),
			sizeOrDash(t.RAMQuotaBytes), sizeOrDash(t.DiskQuotaBytes), seconds(t.TTLSeconds), cmp.Or(t.Label, "-"))
	}
	if len(s.Tenants) > shownTenants {
		fmt.Fprintf(w, "Only the %d largest are shown. Tenants without a quota of their own: %d.\n", shownTenants, s.UnnamedTenants)
	}
	var misses []string
	for _, reason := range slices.Sorted(maps.Keys(s.Misses)) {
		if s.Misses[reason] > 0 {
			misses = append(misses, fmt.Sprintf("%s %d", strings.ReplaceAll(reason, "_", " "), s.Misses[reason]))
		}
	}
	fmt.Fprintf(w, "\nLookups that ended at a miss: %s.\n", cmp.Or(strings.Join(misses, ", "), "none"))
}

func describeUsage(u proto.Usage) string {
	ratio, rate := "-", "-"
	if u.Ratio > 0 {
		ratio = fmt.Sprintf("%.2f", u.Ratio)
	}
	if u.Hits+u.Misses > 0 {
		rate = fmt.Sprintf("%.1f%%", 100*u.HitRate)
	}
	return fmt.Sprintf("%d\t%s\t%s\t%s\t%s\t%s", u.Chunks, sizeOrDash(u.RAMBytes), sizeOrDash(u.DiskBytes), ratio, rate, seconds(u.SavedSeconds))
}

func sizeOrDash(bytes int64) string {
	if bytes == 0 {
		return "-"
	}
	return byteSize(bytes).String()
}

func seconds(s float64) string {
	if s == 0 {
		return "-"
	}
	return time.Duration(s * float64(time.Second)).Round(time.Second).String()
}
