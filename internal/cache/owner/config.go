package owner

import (
	"cmp"
	"log/slog"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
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
	KeyFile             string
	Threads             int
	Policy              string
	SharedDir           string
	SharedCapacityBytes int64
	Backends            []tier.Backend
	Quotas              map[proto.Tenant]proto.Quota
	DefaultQuota        proto.Quota
	TTL                 time.Duration

	// Socket is where a server offers this owner, if one does. It is noted in each directory.
	Socket string
	// Version is the server's release.
	Version string
	// MissingMount, if set, returns the point of a file system that a directory is meant to be on, but which is not mounted.
	MissingMount func(dir string) string
	// Predecessor, if set, leaves its arena's chunks to this owner, which serves nothing until Inherit.
	Predecessor *Legacy
	// Resuming says that these settings have served already. A tier that a first start would refuse as a mistake is then only down.
	Resuming bool
	Log      *slog.Logger
	// Observe is told how long each stage took. It must not block.
	Observe func(Stage, time.Duration)
	// Scheduler, FS and Arena replace the machine's. The owner takes the arena over, and its size for RAMBytes.
	Scheduler sched.Scheduler
	FS        vfs.FS
	Arena     *arena.Arena
	// Keys replace those of KeyFile, which may have changed by the time that a server opens its owner again.
	Keys *seal.Keys
	// Stall is how long one step of I/O may take before it counts as stuck.
	Stall time.Duration

	// plugins are the backends, in the order in which loads try them.
	plugins []tier.Plugin
	// sharedSegments says which of its predecessor's the arena has.
	sharedSegments []bool
	ties           *drive.Ties
}

func (c *Config) newPolicy() policy.Policy {
	p, _ := policy.New(c.Policy) // complete has tried the name.
	return p
}

// retryPause is how long a tier that has failed is left alone.
func (c *Config) retryPause() time.Duration { return c.Stall / 4 }

// writers returns how many levels take writes.
func (c *Config) writers() int {
	count := min(len(c.Dirs), 1)
	for _, plugin := range c.plugins {
		if !plugin.ReadOnly {
			count++
		}
	}
	return count
}

func (c *Config) newDrive(path string, token uint64) tier.Local {
	return drive.New(path, drive.Options{
		FS: c.FS, Scheduler: c.Scheduler, Threads: c.Threads, DirectIO: c.DirectIO, Keys: c.Keys, Log: c.Log,
		Beat: c.Stall / 10, Note: drive.Note{Token: token, Socket: c.Socket}, Ties: c.ties,
	})
}

// complete checks c, and fills in from the machine whatever the owner has not been handed. Nothing else here looks at the machine.
func (c *Config) complete() error {
	c.Threads = cmp.Or(c.Threads, defaultThreads)
	c.Stall = cmp.Or(c.Stall, defaultStall)
	c.Log = cmp.Or(c.Log, slog.New(slog.DiscardHandler))
	c.Scheduler, c.FS = cmp.Or[sched.Scheduler](c.Scheduler, sched.Real{}), cmp.Or[vfs.FS](c.FS, vfs.OS{})
	if c.Observe == nil {
		c.Observe = func(Stage, time.Duration) {}
	}
	if c.ties = drive.NewTies(nil, false); c.Predecessor != nil {
		c.ties = drive.NewTies(c.Predecessor.Ties, !c.Resuming)
	}
	if err := c.completeKeys(); err != nil {
		return err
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
	if err := cmp.Or(c.completeDirs(), c.completeShared(), c.completePlugins(), c.completeQuotas()); err != nil {
		return err
	}
	if _, err := policy.New(c.Policy); err != nil {
		return proto.Invalidf("%v", err)
	}
	return c.completeRAM()
}

// label is what metrics and terminals can show as it is, and what no tag can be mistaken for.
var label = regexp.MustCompile(`^[\pL\pN][\pL\pN_.@-]{0,30}$`)

func (c *Config) completeQuotas() error {
	if c.Quotas = maps.Clone(c.Quotas); len(c.Quotas) > proto.MaxQuotas {
		return proto.Invalidf("quotas for %d tenants: the limit is %d, and the default quota is for any others", len(c.Quotas), proto.MaxQuotas)
	} else if c.DefaultQuota.Label != "" {
		return proto.Invalidf("the default quota cannot have a label")
	}
	taken := map[string]bool{"none": true, "unnamed": true}
	for _, q := range append(slices.Collect(maps.Values(c.Quotas)), c.DefaultQuota, proto.Quota{TTL: c.TTL}) {
		switch {
		case q.RAMBytes < 0 || q.DiskBytes < 0:
			return proto.Invalidf("a quota of %d bytes", min(q.RAMBytes, q.DiskBytes))
		case q.DiskBytes > 0 && len(c.Dirs) == 0:
			return proto.Invalidf("a quota of %s on disk, but no directory for it to cap", units.Size(q.DiskBytes))
		case q.Label != "" && (taken[q.Label] || !label.MatchString(q.Label)):
			return proto.Invalidf("the label %q: want up to 31 letters, digits and _.@-, used once, and not none or unnamed", q.Label)
		case proto.CheckTTL(q.TTL) != nil:
			return proto.CheckTTL(q.TTL)
		}
		taken[q.Label] = true
	}
	return nil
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
		Dir: dir, CapacityBytes: c.SharedCapacityBytes, FS: c.FS, Threads: c.Threads, DirectIO: c.DirectIO, Beat: c.Stall, Ties: c.ties,
	}))
	return nil
}

func (c *Config) completeKeys() (err error) {
	if c.Keys == nil {
		c.Keys, err = seal.Load(c.KeyFile)
	}
	return err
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

func (c *Config) completeRAM() (err error) {
	if c.Arena != nil {
		c.RAMBytes = c.Arena.Bytes
		return nil
	}
	c.RAMBytes = cmp.Or(c.RAMBytes, min(defaultRAMBytes, hostmem.Limit()/4))
	if c.RAMBytes < proto.PageBytes {
		return proto.Invalidf("%s of RAM: the arena needs at least %s", units.Size(c.RAMBytes), units.Size(proto.PageBytes))
	}
	if c.RAMBytes -= c.RAMBytes % proto.PageBytes; c.Predecessor != nil {
		if err := c.Predecessor.check(); err != nil {
			return err
		}
		c.Arena, c.sharedSegments, err = c.Predecessor.Arena.Successor(c.RAMBytes, c.Predecessor.Busy)
		return err
	}
	// The arena cannot be reclaimed, so filling the limit with it ends in the OOM killer.
	if err := hostmem.Check(c.RAMBytes); err != nil {
		return proto.Invalidf("the size of the RAM tier: %v", err)
	}
	c.Arena, err = arena.Create(c.RAMBytes)
	return err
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
