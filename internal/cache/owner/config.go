package owner

import (
	"cmp"
	"log/slog"
	"path/filepath"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/internal/units"
)

const (
	maxDirs          = 64
	maxThreads       = 1024
	minCapacityBytes = 1 << 20
	defaultRAMBytes  = 4 << 30
	defaultThreads   = 16
	defaultStall     = 10 * time.Second
)

// A Stage is a step on a part's way, for Config.Observe.
type Stage string

// The stages. A backend's reads and writes are prefixed with its kind, as in s3_read.
const (
	StageLookup     Stage = "lookup"
	StageLoadWait   Stage = "load_wait"
	StageLoadMove   Stage = "load_move"
	StageStoreWait  Stage = "store_wait"
	StageStoreMove  Stage = "store_move"
	StageWriteQueue Stage = "write_queue"
	StageRead       Stage = "read"
	StageWrite      Stage = "write"
	StageChecksum   Stage = "checksum"
)

// Config sets an owner up. Its zero value works; kvcache.Options documents the fields that users see.
type Config struct {
	RAMBytes            int64
	Dirs                []string
	CapacityBytes       int64
	MinFreeBytes        int64
	WriteBytesPerDay    int64
	DirectIO            bool
	Threads             int
	Policy              string
	SharedDir           string
	SharedCapacityBytes int64
	Backends            []tier.Backend

	// Socket is where a server offers this owner, if one does. It is noted in each directory.
	Socket string
	Log    *slog.Logger
	// Observe is told how long each stage took. It must not block.
	Observe func(Stage, time.Duration)
	System  drive.System
	// Stall is how long one step of I/O may take before it counts as stuck.
	Stall time.Duration

	// plugins are the backends, in the order in which loads try them.
	plugins []tier.Plugin
}

// retryPause is how long a tier that has failed is left alone.
func (c *Config) retryPause() time.Duration { return c.Stall / 4 }

// complete checks c and fills in the defaults that need no look at a drive.
func (c *Config) complete() error {
	c.Threads = cmp.Or(c.Threads, defaultThreads)
	c.Stall = cmp.Or(c.Stall, defaultStall)
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	c.System = cmp.Or[drive.System](c.System, drive.OS{})
	if c.Observe == nil {
		c.Observe = func(Stage, time.Duration) {}
	}
	switch {
	case c.Threads < 1 || c.Threads > maxThreads:
		return proto.Invalidf("%d threads: want 1 to %d", c.Threads, maxThreads)
	case c.WriteBytesPerDay < 0:
		return proto.Invalidf("a write budget of %d bytes", c.WriteBytesPerDay)
	case c.CapacityBytes != 0 && len(c.Dirs) == 0:
		return proto.Invalidf("a capacity of %s, but no directory for it to cap", units.Size(c.CapacityBytes))
	case c.CapacityBytes != 0 && c.CapacityBytes < minCapacityBytes*int64(len(c.Dirs)):
		return proto.Invalidf("a capacity of %s: each directory needs at least %s", units.Size(c.CapacityBytes), units.Size(minCapacityBytes))
	}
	if err := c.completeRAM(); err != nil {
		return err
	}
	return cmp.Or(c.completeDirs(), c.completeShared(), c.completePlugins())
}

func (c *Config) completeShared() error {
	dir, err := filepath.Abs(c.SharedDir)
	switch {
	case c.SharedDir == "" && c.SharedCapacityBytes == 0:
		return nil
	case c.SharedDir == "":
		return proto.Invalidf("a shared capacity of %s, but no shared directory for it to cap", units.Size(c.SharedCapacityBytes))
	case err != nil:
		return proto.Invalidf("%q is not the path of a directory", c.SharedDir)
	case c.SharedCapacityBytes < minCapacityBytes:
		return proto.Invalidf("a shared capacity of %s: %q needs one, of at least %s", units.Size(c.SharedCapacityBytes), c.SharedDir, units.Size(minCapacityBytes))
	case slices.Contains(c.Dirs, dir):
		return proto.Invalidf("directory %q is named both as this host's own and as shared", c.SharedDir)
	}
	c.Backends = append(slices.Clip(c.Backends), shared.Backend(shared.Options{
		Dir: dir, CapacityBytes: c.SharedCapacityBytes, System: c.System, Threads: c.Threads, DirectIO: c.DirectIO, Beat: c.Stall,
	}))
	return nil
}

func (c *Config) completePlugins() error {
	for i, backend := range c.Backends {
		p := tier.PluginOf(backend)
		switch {
		case p.Open == nil || p.Kind <= proto.Disk || p.Kind >= proto.Tiers:
			return proto.Invalidf("backend %d is empty: make it with s3.New or peers.New", i)
		case slices.ContainsFunc(c.plugins, func(other tier.Plugin) bool { return other.Kind == p.Kind }):
			return proto.Invalidf("two backends for the %v tier: a cache takes one of each kind", p.Kind)
		}
		c.plugins = append(c.plugins, p)
	}
	slices.SortFunc(c.plugins, func(a, b tier.Plugin) int { return cmp.Compare(a.Kind, b.Kind) })
	return nil
}

func (c *Config) completeRAM() error {
	c.RAMBytes = cmp.Or(c.RAMBytes, min(defaultRAMBytes, hostmem.Limit()/4))
	if c.RAMBytes < proto.PageBytes {
		return proto.Invalidf("%s of RAM: the arena needs at least %s", units.Size(c.RAMBytes), units.Size(proto.PageBytes))
	}
	// The arena cannot be reclaimed, so filling the limit with it ends in the OOM killer.
	if err := hostmem.Check(c.RAMBytes); err != nil {
		return proto.Invalidf("the size of the RAM tier: %v", err)
	}
	c.RAMBytes -= c.RAMBytes % proto.PageBytes
	return nil
}

func (c *Config) completeDirs() error {
	if len(c.Dirs) > maxDirs {
		return proto.Invalidf("%d directories: the limit is %d", len(c.Dirs), maxDirs)
	}
	var dirs []string
	for _, dir := range c.Dirs {
		// Absolute, so that the process may change its working directory.
		absolute, err := filepath.Abs(dir)
		switch {
		case dir == "" || err != nil:
			return proto.Invalidf("%q is not the path of a directory", dir)
		case slices.Contains(dirs, absolute):
			return proto.Invalidf("directory %q is named twice", dir)
		}
		dirs = append(dirs, absolute)
	}
	c.Dirs = dirs
	return nil
}
