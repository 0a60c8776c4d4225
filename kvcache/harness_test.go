package kvcache_test

import (
	"cmp"
	"context"
	"log/slog"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	KiB = 1 << 10
	MiB = 1 << 20
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A site is one way to run a cache: on some device, embedded or through a server.
type site struct {
	*testing.T
	device *device.Device
	served bool
	dir    string
	faults faults
	// stall, if set, shortens the time after which I/O counts as stuck.
	stall time.Duration

	cache  *kvcache.Cache
	server *servertest.Server
}

// everywhere runs a test on every driver, embedded and through a server.
func everywhere(t *testing.T, test func(*site)) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		for _, mode := range []string{"embedded", "server"} {
			if mode == "server" && dev.Info().Driver == "opencl" {
				continue // The server knows nothing of devices, and the other drivers cover it.
			}
			runSite(t, dev, mode, test)
		}
	})
}

// onHost is everywhere for what no driver has a part in.
func onHost(t *testing.T, test func(*site)) {
	dev := testutil.Must(device.Open("host"))(t)
	t.Cleanup(func() { testutil.Check(t, dev.Close()) })
	runSite(t, dev, "embedded", test)
	runSite(t, dev, "server", test)
}

func runSite(t *testing.T, dev *device.Device, mode string, test func(*site)) {
	t.Run(mode, func(t *testing.T) {
		s := &site{T: t, device: dev, served: mode == "server", dir: t.TempDir()}
		defer s.stop()
		test(s)
	})
}

// open closes the site's cache, if there is one, and opens another, so that the arena is cold.
func (s *site) open(opts kvcache.Options) {
	s.Helper()
	if s.cache != nil {
		testutil.Check(s, s.cache.Close(s.Context()))
	}
	s.stop()
	opts.RAMBytes = cmp.Or(opts.RAMBytes, 8*MiB)
	opts.Policy = cmp.Or(opts.Policy, "lru")
	opts.Logger = cmp.Or(opts.Logger, slog.New(slog.DiscardHandler))
	if s.served {
		s.server = servertest.Start(s, owner.Config{
			RAMBytes: opts.RAMBytes, Dirs: opts.Dirs, CapacityBytes: opts.CapacityBytes, MinFreeBytes: opts.MinFreeBytes,
			WriteBytesPerDay: opts.WriteBytesPerDay, DirectIO: opts.DirectIO, Threads: opts.Threads, Policy: opts.Policy,
			SharedDir: opts.SharedDir, SharedCapacityBytes: opts.SharedCapacityBytes, Backends: opts.Backends,
			Quotas: opts.Quotas, DefaultQuota: opts.DefaultQuota, TTL: opts.TTL,
			Log: opts.Logger, FS: s.faults.system(), Stall: s.stall,
		})
		opts = kvcache.Options{Server: s.server.Socket, NoCompression: opts.NoCompression, Timeout: opts.Timeout, Logger: opts.Logger}
	}
	s.cache = testutil.Must(kvcache.OpenWith(s.Context(), opts, func(ctx context.Context, config owner.Config) (*owner.Owner, error) {
		config.FS, config.Stall = s.faults.system(), s.stall
		return owner.Open(ctx, config)
	}))(s)
}

// openDir is open with the site's directory behind the arena, and waits until that is indexed.
func (s *site) openDir(opts kvcache.Options) {
	s.Helper()
	if opts.Dirs == nil {
		opts.Dirs = []string{s.dir}
	}
	s.open(opts)
	s.await("the index", func() bool { return s.stats().DirsIndexing == 0 })
}

func (s *site) stop() {
	if s.cache != nil {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		defer cancel()
		_ = s.cache.Close(ctx) // Tests that care call Close themselves.
	}
	if s.server != nil {
		s.server.Stop()
	}
	s.cache, s.server = nil, nil
}

func (s *site) stats() kvcache.Stats { return testutil.Must(s.cache.Stats(s.Context()))(s) }

func (s *site) flush() {
	s.Helper()
	testutil.Check(s, s.cache.Flush(s.Context()))
}

func (s *site) await(what string, happened func() bool) {
	s.Helper()
	for began := time.Now(); !happened(); time.Sleep(time.Millisecond) {
		if time.Since(began) > 30*time.Second {
			s.Fatalf("still waiting for %s: %+v", what, s.stats())
		}
	}
}

func (s *site) usage() chaos.Usage { return testutil.Must(chaos.Measure([]string{s.dir}))(s) }

// fileOf returns the path of a key's first file.
func (s *site) fileOf(key kvcache.Key) string {
	s.Helper()
	paths := testutil.Must(filepath.Glob(filepath.Join(s.dir, "*", "*", "*"+key.String()+"*")))(s)
	if len(paths) == 0 {
		s.Fatalf("no file for %v", key)
	}
	return paths[0]
}

// faults is the real file system, with a hook that can delay or fail any call.
type faults struct {
	hook atomic.Pointer[func(call) error]
	// space, if set, replaces what the file system says of itself.
	space atomic.Pointer[func() vfs.Space]
}

type call struct {
	op, path string
	flags    int
	offset   int64
}

func (f *faults) set(hook func(call) error) { f.hook.Store(&hook) }
func (f *faults) clear()                    { f.hook.Store(nil) }

// block holds the calls that match until release is called. blocked counts them.
func (f *faults) block(matches func(call) bool) (blocked *atomic.Int64, release func()) {
	gate, release := context.WithCancel(context.Background())
	blocked = new(atomic.Int64)
	f.set(func(c call) error {
		if matches(c) {
			blocked.Add(1)
			<-gate.Done()
		}
		return nil
	})
	return blocked, release
}

func (f *faults) before(c call) error {
	if hook := f.hook.Load(); hook != nil {
		if err := (*hook)(c); err != nil {
			return err
		}
	}
	return nil
}

func (f *faults) system() vfs.FS {
	return vfs.Faulty{FS: vfs.OS{}, Intercept: func(c *vfs.Call) error {
		switch c.Op {
		case vfs.OpSpace:
			c.Space = vfs.Space{TotalBytes: 1 << 40, FreeBytes: 1 << 40}
			if space := f.space.Load(); space != nil {
				c.Space = (*space)()
			}
			return nil
		case vfs.OpOpen, vfs.OpList, vfs.OpRemove, vfs.OpRead, vfs.OpWrite:
			if err := f.before(call{string(c.Op), c.Path, c.Flags, c.Offset}); err != nil {
				return err
			}
		}
		return c.Do()
	}}
}
