package shared_test

import (
	"context"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/tier/tiertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
)

// A mount is the real file system, which can fail, or hold up reads of data.
type mount struct {
	vfs.OS
	down    atomic.Bool
	stalled sync.RWMutex
}

func (m *mount) Stat(path string) (vfs.Info, error) {
	if m.down.Load() {
		return vfs.Info{}, syscall.EIO
	}
	return m.OS.Stat(path)
}

func (m *mount) Open(path string, flags int) (vfs.File, error) {
	if m.down.Load() {
		return nil, syscall.EIO
	}
	file, err := m.OS.Open(path, flags)
	return mountedFile{file, m}, err
}

type mountedFile struct {
	vfs.File
	mount *mount
}

func (f mountedFile) Read(b []byte, offset int64) (int, error) {
	if offset > 0 {
		f.mount.stalled.RLock()
		defer f.mount.stalled.RUnlock()
	}
	return f.File.Read(b, offset)
}

func TestSuiteOnAPlainDirectory(t *testing.T) {
	t.Parallel()
	runSuite(t, func(dir string, system vfs.FS) tier.Backend {
		return tier.NewBackend(tier.Plugin{Open: func(_ context.Context, env tier.Env) (tier.Tier, error) {
			d := drive.New(dir, drive.Options{FS: system, Threads: 4, Keys: env.Keys, Log: env.Log})
			return d, d.Prepare(context.Background(), func() {})
		}})
	})
}

func TestSuiteOnASharedDirectory(t *testing.T) {
	t.Parallel()
	runSuite(t, func(dir string, system vfs.FS) tier.Backend {
		return shared.Backend(shared.Options{Dir: dir, CapacityBytes: 1 << 30, FS: system, Threads: 4, Beat: 10 * time.Second})
	})
}

func runSuite(t *testing.T, backend func(dir string, system vfs.FS) tier.Backend) {
	t.Run("as it is", func(t *testing.T) { runSuiteWith(t, nil, backend) })
	t.Run("encrypted", func(t *testing.T) { runSuiteWith(t, keytest.Keys(t, "a"), backend) })
}

func runSuiteWith(t *testing.T, keys *seal.Keys, backend func(dir string, system vfs.FS) tier.Backend) {
	tiertest.Run(t, func(t *testing.T) tiertest.Rig {
		m, dir := new(mount), t.TempDir()
		path := drive.NewFolder(m, dir).Path
		return tiertest.Rig{
			Backend: backend(dir, m),
			Keys:    keys,
			Damage: func(p proto.Part) {
				data := testutil.Must(os.ReadFile(path(p)))(t)
				data[len(data)-proto.PageBytes]++
				testutil.Check(t, os.WriteFile(path(p), data, 0o600))
			},
			Drop: func(p proto.Part) { testutil.Check(t, os.Remove(path(p))) },
			Outage: func() func() {
				m.down.Store(true)
				return func() { m.down.Store(false) }
			},
			Stall: func() func() {
				m.stalled.Lock()
				return m.stalled.Unlock
			},
			Uninterruptible: true,
		}
	})
}
