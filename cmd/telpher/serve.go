package main

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"time"

	"github.com/telpher-io/telpher/cmd/telpher/internal/monitor"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/logging"
)

type serveCommand struct {
	Socket          string        `env:"TELPHER_SOCKET" required:"" path:"file" placeholder:"PATH" help:"Unix socket to listen on. Only this user can open it."`
	Group           string        `env:"TELPHER_GROUP" placeholder:"NAME" help:"Group, by name or number, that may open the socket too. Every client can read the whole cache."`
	RAM             byteSize      `env:"TELPHER_RAM" nonzero:"" placeholder:"SIZE" help:"Size of the arena, the RAM tier. Default: 4GiB, or a quarter of the memory limit if that is less."`
	Dir             []string      `env:"TELPHER_DIR" sep:"none" path:"dir" placeholder:"DIR" help:"Directory behind the arena. Give it once for each drive; in the environment, separate them with colons."`
	Capacity        byteSize      `env:"TELPHER_CAPACITY" nonzero:"" placeholder:"SIZE" help:"Cap on all directories together. Default: half of their file systems."`
	SharedDir       string        `env:"TELPHER_SHARED_DIR" path:"dir" placeholder:"DIR" help:"Directory that several hosts use at once, as on NFS. It lies behind --dir, or in its place."`
	SharedCapacity  byteSize      `env:"TELPHER_SHARED_CAPACITY" nonzero:"" placeholder:"SIZE" help:"Cap on --shared-dir for all hosts together. Required with it."`
	MinFree         *byteSize     `env:"TELPHER_MIN_FREE" placeholder:"SIZE" help:"Space to keep free on each file system. Default: 1GiB, or 5% if that is less."`
	WriteBudget     byteSize      `env:"TELPHER_WRITE_BUDGET" nonzero:"" placeholder:"SIZE" help:"Bytes a day to write at most. Chunks beyond that stay in RAM only."`
	DirectIO        bool          `env:"TELPHER_DIRECT_IO" name:"direct-io" help:"Bypass the page cache."`
	KeyFile         string        `env:"TELPHER_KEY_FILE" path:"file" placeholder:"FILE" help:"Encrypt the chunks in directories and the bucket. Each line is a key from 'openssl rand -hex 32': the first encrypts, and any decrypts."`
	Threads         int           `env:"TELPHER_THREADS" default:"16" nonzero:"" help:"Reads, and writes, that each directory runs at once."`
	Policy          string        `env:"TELPHER_POLICY" placeholder:"NAME" help:"Eviction policy: adaptive, the default, or lru."`
	Metrics         string        `env:"TELPHER_METRICS" placeholder:"ADDR" help:"Address such as 127.0.0.1:9400 for /metrics, /healthz and /readyz."`
	ShutdownTimeout time.Duration `env:"TELPHER_SHUTDOWN_TIMEOUT" default:"25s" help:"How long to go on writing pending chunks after SIGTERM."`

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
	var watcher *monitor.Monitor
	if c.Metrics != "" {
		if watcher, err = monitor.Start(ctx, c.Metrics, log); err != nil {
			return err
		}
		defer watcher.Close()
		config.Observe = watcher.Observe
	}
	listener, err := socket.Listen(ctx, c.Socket, c.Group)
	if err != nil {
		return err
	}
	defer listener.Close()
	if folder := listener.ClosedFolder(); folder != "" {
		log.Warn("the group cannot enter a folder on the way to the socket: chmod a+x it", "folder", folder, "group", c.Group)
	}
	cache, err := owner.Open(ctx, config)
	if err != nil {
		return err
	}
	if watcher != nil {
		watcher.Watch(ctx, cache.Stats, listener.Reachable, listener.Room, cache.Ready)
	}

	caps := cache.Caps()
	log.Info("serving", "socket", c.Socket, "ram", byteSize(caps.RAMBytes), "capacity", byteSize(caps.DiskBytes), "dirs", config.Dirs)
	socket.Serve(ctx, listener, cache, log)
	log.Info("stopping", "unwritten", byteSize(cache.Stats().UnwrittenBytes))
	deadline, cancel := context.WithTimeout(context.WithoutCancel(ctx), c.ShutdownTimeout)
	defer cancel()
	return cache.Close(deadline)
}

func (c *serveCommand) ownerConfig() owner.Config {
	config := owner.Config{
		RAMBytes: int64(c.RAM), Dirs: c.Dir, CapacityBytes: int64(c.Capacity), WriteBytesPerDay: int64(c.WriteBudget),
		DirectIO: c.DirectIO, Threads: c.Threads, Policy: c.Policy, SharedDir: c.SharedDir, SharedCapacityBytes: int64(c.SharedCapacity),
	}
	if c.MinFree != nil {
		config.MinFreeBytes = cmp.Or(int64(*c.MinFree), -1)
	}
	return config
}
