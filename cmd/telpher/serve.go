package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/cmd/telpher/internal/monitor"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/logging"
	"github.com/telpher-io/telpher/internal/sys/mounts"
)

type serveCommand struct {
	Socket          string        `env:"TELPHER_SOCKET" required:"" path:"file" placeholder:"PATH" help:"Unix socket to listen on. Only this user can open it."`
	Group           string        `env:"TELPHER_GROUP" placeholder:"NAME" help:"Group, by name or number, that may open the socket too. Every client can read the whole cache."`
	RAM             byteSize      `env:"TELPHER_RAM" nonzero:"" placeholder:"SIZE" help:"Size of the RAM tier. Default: 4GiB, or a quarter of the memory limit if that is less."`
	Dir             []string      `env:"TELPHER_DIR" sep:"none" path:"dir" placeholder:"DIR" help:"Directory behind the RAM tier. Give it once for each drive; in the environment, separate them with colons."`
	Capacity        byteSize      `env:"TELPHER_CAPACITY" nonzero:"" placeholder:"SIZE" help:"Cap on all directories together. Default: half of their file systems."`
	SharedDir       string        `env:"TELPHER_SHARED_DIR" path:"dir" placeholder:"DIR" help:"Directory that several hosts use at once, as on NFS. It lies behind --dir, or in its place."`
	SharedCapacity  byteSize      `env:"TELPHER_SHARED_CAPACITY" nonzero:"" placeholder:"SIZE" help:"Cap on --shared-dir for all hosts together. Required with it."`
	MinFree         *byteSize     `env:"TELPHER_MIN_FREE" placeholder:"SIZE" help:"Space to keep free on each file system. Default: 1GiB, or 5% if that is less."`
	WriteBudget     byteSize      `env:"TELPHER_WRITE_BUDGET" nonzero:"" placeholder:"SIZE" help:"Bytes a day to write at most. Chunks beyond that stay in RAM only."`
	DirectIO        bool          `env:"TELPHER_DIRECT_IO" name:"direct-io" help:"Bypass the page cache."`
	KeyFile         string        `env:"TELPHER_KEY_FILE" path:"file" placeholder:"FILE" help:"Encrypt the chunks in directories and the bucket. Each line is a key from 'openssl rand -hex 32': the first encrypts, and any decrypts."`
	Threads         int           `env:"TELPHER_THREADS" default:"16" nonzero:"" help:"Reads, and writes, that each directory runs at once."`
	Policy          string        `env:"TELPHER_POLICY" placeholder:"NAME" help:"Eviction policy: adaptive, the default, or lru."`
	Quota           []string      `env:"TELPHER_QUOTA" sep:";" placeholder:"tenant=NAME,ram=SIZE,disk=SIZE,ttl=TIME,label=TEXT" help:"Limits of one tenant, or without tenant= of each that has none. Give it once for each; in the environment, separate them with semicolons."`
	TTL             time.Duration `env:"TELPHER_TTL" name:"ttl" nonzero:"" placeholder:"TIME" help:"How long a chunk lives after its store, such as 24h. Default: until it is evicted."`
	Replace         bool          `env:"TELPHER_REPLACE" help:"Take over from the server on this socket, with its clients and what it has in RAM. If this one cannot start, that one goes on."`
	Metrics         string        `env:"TELPHER_METRICS" placeholder:"ADDR" help:"Address such as 127.0.0.1:9400 for /metrics, /healthz and /readyz."`
	ShutdownTimeout time.Duration `env:"TELPHER_SHUTDOWN_TIMEOUT" default:"25s" help:"How long to go on writing pending chunks after SIGTERM."`
	Launched        launch.Life   `hidden:""`

	S3 *string `env:"TELPHER_S3" name:"s3" placeholder:"URL" help:"Bucket behind the other tiers, as s3://bucket/prefix. Give it a lifecycle rule: nothing else caps it."`
	s3Flags
	peerFlags
}

func (c *serveCommand) Run(ctx context.Context) error {
	if c.ShutdownTimeout < 0 {
		return usagef("--shutdown-timeout: %v is negative", c.ShutdownTimeout)
	}
	log, err := logging.FromEnv(slog.LevelInfo)
	if err != nil {
		return usageError{err}
	}
	config := c.ownerConfig()
	config.Log = log
	if config.Socket, err = filepath.Abs(c.Socket); err != nil {
		return err
	}
	if config.Keys, err = seal.Load(c.KeyFile); err != nil {
		return err
	}
	if config.Backends, err = c.s3Backends(c.S3); err != nil {
		return err
	}
	group, err := c.peerBackends()
	if err != nil {
		return err
	}
	config.Backends = append(config.Backends, group...)
	if config.Quotas, config.DefaultQuota, err = readQuotas(c.Quota); err != nil {
		return err
	}
	s := &serving{serveCommand: c, config: config, log: log}
	defer s.closeMonitor()
	if err := s.start(ctx); err != nil {
		return err
	}
	defer s.listener.Close()
	defer launch.KeepPID(ctx, config.Socket, s.listener.Reachable)()
	return s.run(ctx, launch.TellStarter(c.Launched, config.Socket, log))
}

// A serving is a server's life.
type serving struct {
	*serveCommand
	config   owner.Config
	log      *slog.Logger
	listener *socket.Listener
	// watcher is nil without --metrics.
	watcher *monitor.Monitor
	cache   *owner.Owner
}

func (s *serving) start(ctx context.Context) (err error) {
	if s.Replace {
		if err := s.takeOver(ctx); !errors.Is(err, socket.ErrNoServer) {
			return err
		}
		s.log.Info("there is no server to replace", "socket", s.Socket)
	}
	if err := s.startMonitor(ctx); err != nil {
		return err
	} else if s.listener, err = socket.Listen(ctx, s.Socket, s.Group); err != nil {
		return err
	}
	if err = s.open(ctx, nil); err != nil {
		s.listener.Close()
	}
	return err
}

func (s *serving) startMonitor(ctx context.Context) (err error) {
	if s.Metrics != "" && s.watcher == nil {
		s.watcher, err = monitor.Start(ctx, s.Metrics, s.log)
	}
	return err
}

func (s *serving) closeMonitor() {
	if s.watcher != nil {
		s.watcher.Close()
		s.watcher = nil
	}
}

// open opens the owner. predecessor may be nil.
func (s *serving) open(ctx context.Context, predecessor *owner.Legacy) (err error) {
	config := s.config
	if config.Predecessor = predecessor; s.watcher != nil {
		config.Observe = s.watcher.Observe
	}
	s.cache, err = owner.Open(ctx, config)
	return err
}

// run serves until ctx ends, a successor has taken over, or the server is no longer wanted.
func (s *serving) run(ctx context.Context, starter *launch.Starter) error {
	if folder := s.listener.ClosedFolder(); folder != "" {
		s.log.Warn("the group cannot enter a folder on the way to the socket: chmod a+x it", "folder", folder, "group", s.Group)
	}
	for {
		if s.watcher != nil {
			s.watcher.WatchTenants(s.cache.Status)
			s.watcher.Watch(ctx, s.cache.Stats, s.listener.Reachable, s.listener.Room, s.cache.Ready)
		}
		caps := s.cache.Caps()
		s.log.Info("serving", "socket", s.Socket, "ram", byteSize(caps.RAMBytes), "capacity", byteSize(caps.DiskBytes), "dirs", s.config.Dirs)
		successor := s.serve(ctx, starter)
		if successor == nil {
			break
		} else if goesOn, err := s.giveWay(ctx, successor); !goesOn {
			return err
		}
	}
	s.log.Info("stopping", "unwritten", byteSize(s.cache.Stats().UnwrittenBytes))
	deadline, cancel := context.WithTimeout(context.WithoutCancel(ctx), s.ShutdownTimeout)
	defer cancel()
	return s.cache.Close(deadline)
}

func (s *serving) serve(ctx context.Context, starter *launch.Starter) *socket.Successor {
	cache := s.cache
	ctx, cancel := starter.WhileWanted(ctx, func() int64 { return cache.Stats().Clients })
	defer cancel()
	return socket.ServeUntilReplaced(ctx, s.listener, cache, s.log)
}

func (c *serveCommand) ownerConfig() owner.Config {
	config := owner.Config{
		RAMBytes: int64(c.RAM), Dirs: c.Dir, CapacityBytes: int64(c.Capacity), WriteBytesPerDay: int64(c.WriteBudget),
		DirectIO: c.DirectIO, Threads: c.Threads, Policy: c.Policy, SharedDir: c.SharedDir, SharedCapacityBytes: int64(c.SharedCapacity),
		TTL: c.TTL, Version: version, MissingMount: mounts.MissingHere,
	}
	if c.MinFree != nil {
		config.MinFreeBytes = cmp.Or(int64(*c.MinFree), -1)
	}
	return config
}
