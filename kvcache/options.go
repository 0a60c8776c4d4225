package kvcache

import (
	"cmp"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/logging"
	"github.com/telpher-io/telpher/internal/userpath"
)

const defaultTimeout = 30 * time.Second

// A Backend is a tier behind the arena and the directories, which other hosts use too.
// Packages s3 and peers make them, so that only programs which use one link its code.
type Backend = tier.Backend

// Options configure a [Cache]. The zero value is a cache in this process's RAM.
//
// A path may begin with ~ or file:///. One with another scheme, an unexpanded
// variable, or quotes or white space around it is refused.
type Options struct {
	// RAMBytes is the size of the arena, which is the RAM tier. The default is
	// 4 GiB, or a quarter of the process's memory limit if that is less.
	// It can be 90% of that limit at most.
	RAMBytes int64
	// Dirs are up to 64 directories behind the arena, one for each drive. They are
	// made if they are missing. One process at a time can use a directory,
	// and one that other users can write to is refused.
	Dirs []string
	// CapacityBytes caps the disk space that all of Dirs take together.
	// The default is half the size of their file systems.
	CapacityBytes int64
	// MinFreeBytes is how much of each file system is kept free, whatever the capacity.
	// The default is 1 GiB, or 5% if that is less. A negative value keeps nothing free.
	MinFreeBytes int64
	// WriteBytesPerDay, if set, spares the flash: chunks beyond it stay in RAM only.
	// An hour's share can be saved up.
	WriteBytesPerDay int64
	// DirectIO bypasses the page cache, where the file system allows it.
	DirectIO bool
	// KeyFile has the keys that encrypt the chunks in Dirs, SharedDir and S3, one on each line. The first
	// encrypts and any decrypts. Open refuses a tier whose chunks need another, and changes nothing there.
	KeyFile string
	// Threads is how many reads, and how many writes, each directory runs at once. The default is 16.
	Threads int
	// Policy names the eviction policy: "adaptive", the default, or "lru".
	Policy string
	// SharedDir is a directory that the caches of several hosts use at once, as on NFS. It lies behind Dirs, or in their place.
	SharedDir string
	// SharedCapacityBytes caps SharedDir for all of them together, and is required with it. The smallest that any was given holds.
	SharedCapacityBytes int64
	// Backends are further tiers, from packages s3 and peers: one of each at most.
	Backends []Backend
	// Quotas limits up to 256 tenants by name, and DefaultQuota each of the others. Chunks without a tenant count as the zero Tenant's.
	Quotas       map[Tenant]Quota
	DefaultQuota Quota
	// TTL, if set, is how long a chunk lives after its store, from a second on. Use does not prolong it.
	TTL time.Duration

	// Server is the socket of a `telpher serve` to use. The fields above are then
	// the server's to set, and have to be left empty.
	Server string
	// ServerMayBeDown lets Open succeed while the server cannot be reached. The cache connects when it can.
	ServerMayBeDown bool
	// MaxServerRAMBytes, if set, makes a server with a larger RAM tier count as down. A GPU's page tables take
	// about 2 MiB for each GiB of that tier, and a server may be replaced by a larger one at any time.
	MaxServerRAMBytes int64

	// NoCompression makes this cache's stores keep the plain bytes. Its loads still decode what others stored.
	NoCompression bool
	// Timeout is how long a job may go without progress before it fails, and how
	// long Close waits if its context has no deadline. The default is 30 seconds.
	Timeout time.Duration
	// Logger replaces the default, which writes to standard error at the level of
	// TELPHER_LOG, or warnings if that is not set.
	Logger *slog.Logger
}

func (o *Options) complete() (err error) {
	if o.Timeout < 0 {
		return proto.Invalidf("a Timeout of %v", o.Timeout)
	}
	if o.MaxServerRAMBytes < 0 {
		return proto.Invalidf("a MaxServerRAMBytes of %d", o.MaxServerRAMBytes)
	}
	o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	if len(o.Quotas) == 0 {
		o.Quotas = nil
	}
	if o.Server != "" && !reflect.ValueOf(o.ownerConfig()).IsZero() {
		return proto.Invalidf("with the server at %s, its own flags set the tiers and the policy: leave them out here", o.Server)
	}
	if err := o.expandPaths(); err != nil {
		return err
	}
	if o.Logger == nil {
		if o.Logger, err = logging.FromEnv(slog.LevelWarn); err != nil {
			return proto.Invalidf("%v", err)
		}
	}
	return nil
}

func (o *Options) expandPaths() (err error) {
	expand := func(path *string, kind string, read func(string) (string, error)) {
		expanded, cause := read(*path)
		if cause != nil && err == nil {
			err = proto.Invalidf("%q is not the path of a %s: %v", *path, kind, cause)
		}
		*path = expanded
	}
	o.Dirs = slices.Clone(o.Dirs)
	for i := range o.Dirs {
		expand(&o.Dirs[i], "directory", userpath.ExpandDir)
	}
	if o.SharedDir != "" {
		expand(&o.SharedDir, "shared directory", userpath.ExpandDir)
	}
	if o.KeyFile != "" {
		expand(&o.KeyFile, "key file", userpath.Expand)
	}
	if o.Server != "" {
		expand(&o.Server, "socket", userpath.Expand)
	}
	return err
}

func (o *Options) ownerConfig() owner.Config {
	return owner.Config{
		RAMBytes:            o.RAMBytes,
		Dirs:                append([]string(nil), o.Dirs...),
		CapacityBytes:       o.CapacityBytes,
		MinFreeBytes:        o.MinFreeBytes,
		WriteBytesPerDay:    o.WriteBytesPerDay,
		DirectIO:            o.DirectIO,
		KeyFile:             o.KeyFile,
		Threads:             o.Threads,
		Policy:              o.Policy,
		SharedDir:           o.SharedDir,
		SharedCapacityBytes: o.SharedCapacityBytes,
		Backends:            append([]Backend(nil), o.Backends...),
		Quotas:              o.Quotas,
		DefaultQuota:        o.DefaultQuota,
		TTL:                 o.TTL,
	}
}
