// Package chaos is a file system for tests that fails at random, in every way that a drive can.
package chaos

import (
	"cmp"
	"context"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A Fault is one way of failing.
type Fault string

// The faults. Outage and Full last a while, and hit a whole directory.
const (
	IOError    Fault = "I/O error"
	ShortRead  Fault = "short read"
	ShortWrite Fault = "short write"
	ReadFlip   Fault = "bit flipped in a read"
	WriteFlip  Fault = "bit flipped in a write"
	LostWrite  Fault = "lost write"
	BadRename  Fault = "failed rename"
	BadRemove  Fault = "failed removal"
	Deleted    Fault = "file deleted"
	Truncated  Fault = "file truncated"
	Stall      Fault = "stall"
	Full       Fault = "full disk"
	Outage     Fault = "outage"
)

// Odds has, for each fault, in one of how many calls that it could hit it does.
var Odds = map[Fault]int{
	IOError: 150, ShortRead: 10, ShortWrite: 10, ReadFlip: 40, WriteFlip: 60, LostWrite: 100, BadRename: 40,
	BadRemove: 30, Deleted: 30, Truncated: 30, Stall: 600, Full: 800, Outage: 1200,
}

// Options configure a System. Its zero FS and Scheduler are the machine's.
type Options struct {
	FS        vfs.FS
	Scheduler sched.Scheduler
	Seed      uint64
	// Dirs are where the files lie. An outage or a full disk hits one of them.
	Dirs []string
	// Spell is how long a stall, an outage or a full disk lasts.
	Spell time.Duration
	// Rarity multiplies the Odds, and Damage divides those of the faults that cost one file. Both default to 1.
	Rarity, Damage int
}

// A System is an FS that fails. It starts calm.
type System struct {
	vfs.Faulty
	options Options
	// changing is held for reading by whatever changes the machine's disk, so that Usage sees one instant.
	changing sync.RWMutex

	mu     sync.Mutex
	random *rand.Rand
	active bool
	counts map[Fault]int
	until  map[spell]time.Time
}

type spell struct {
	fault Fault
	dir   int
}

// New returns a system.
func New(o Options) *System {
	o.FS, o.Scheduler, o.Rarity = cmp.Or[vfs.FS](o.FS, vfs.OS{}), cmp.Or[sched.Scheduler](o.Scheduler, sched.Real{}), max(o.Rarity, 1)
	o.Damage = max(o.Damage, 1)
	s := &System{options: o, random: rand.New(rand.NewPCG(o.Seed, 0)), counts: map[Fault]int{}, until: map[spell]time.Time{}}
	s.Faulty = vfs.Faulty{FS: o.FS, Intercept: s.intercept}
	return s
}

// SetActive turns the faults on or off.
func (s *System) SetActive(active bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.active = active
}

// Counts returns how often each fault has struck.
func (s *System) Counts() map[Fault]int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.counts)
}

// Usage measures the machine's directories at one instant.
func (s *System) Usage() (Usage, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	return Measure(s.options.Dirs)
}

func (s *System) strikes(fault Fault) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.active {
		return false
	}
	odds := Odds[fault] * s.options.Rarity
	switch fault {
	case ReadFlip, WriteFlip, LostWrite, BadRename, Deleted, Truncated:
		odds /= s.options.Damage
	}
	struck := s.random.IntN(odds) == 0
	if struck {
		s.counts[fault]++
	}
	return struck
}

func (s *System) intN(n int) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.random.IntN(n)
}

// suffers reports whether the directory of path is in a spell of a fault, which may begin now.
func (s *System) suffers(fault Fault, path string) bool {
	key := spell{fault, slices.IndexFunc(s.options.Dirs, func(dir string) bool { return strings.HasPrefix(path+"/", dir+"/") })}
	begins := s.strikes(fault)
	s.mu.Lock()
	defer s.mu.Unlock()
	if begins {
		s.until[key] = s.options.Scheduler.Now().Add(s.options.Spell)
	}
	return s.active && s.options.Scheduler.Now().Before(s.until[key])
}

func (s *System) intercept(c *vfs.Call) error {
	switch c.Op {
	case vfs.OpInfo, vfs.OpResolve, vfs.OpLock:
		return c.Do()
	}
	// A stalled call goes on to do its work, late.
	if s.strikes(Stall) {
		_ = sched.Sleep(context.Background(), s.options.Scheduler, s.options.Spell) // That context never ends.
	}
	creates := c.Op == vfs.OpOpen && c.Flags&syscall.O_CREAT != 0
	switch {
	case s.suffers(Outage, c.Path) || s.strikes(IOError):
		return syscall.EIO
	case (creates || c.Op == vfs.OpWrite || c.Op == vfs.OpAllocate) && s.suffers(Full, c.Path):
		return syscall.ENOSPC
	case c.Op == vfs.OpRename && s.strikes(BadRename), c.Op == vfs.OpRemove && s.strikes(BadRemove):
		return syscall.EACCES
	case c.Op == vfs.OpRead:
		return s.read(c)
	case c.Op == vfs.OpSpace:
		return s.space(c)
	}
	s.changing.RLock()
	defer s.changing.RUnlock()
	if c.Op == vfs.OpWrite {
		return s.write(c)
	} else if c.Op == vfs.OpOpen && c.Flags&syscall.O_ACCMODE == syscall.O_RDONLY && strings.HasSuffix(c.Path, ".kv") {
		s.damage(c.Path)
	}
	return c.Do()
}

// damage may delete or cut short a file that is about to be read.
func (s *System) damage(path string) {
	system := s.options.FS
	if info, err := system.Stat(path); err != nil || info.Bytes == 0 {
		return
	} else if s.strikes(Deleted) {
		_ = system.Remove(path)
	} else if s.strikes(Truncated) {
		s.truncate(path, s.intN(int(info.Bytes)))
	}
}

func (s *System) truncate(path string, size int) {
	if s.options.FS == (vfs.OS{}) {
		// In one call: a scan on another thread must not see the file shorter than it ends up.
		_ = syscall.Truncate(path, int64(size))
		return
	}
	start, _ := vfs.ReadFile(s.options.FS, path, size)
	_ = vfs.WriteFile(s.options.FS, path, syscall.O_TRUNC, start)
}

func (s *System) read(c *vfs.Call) error {
	if s.strikes(ShortRead) {
		c.Data = c.Data[:1+s.intN(len(c.Data))]
	}
	err := c.Do()
	if c.Moved > 0 && s.strikes(ReadFlip) {
		s.flip(c.Data[:c.Moved])
	}
	return err
}

func (s *System) write(c *vfs.Call) error {
	if s.strikes(ShortWrite) {
		c.Data = c.Data[:1+s.intN(len(c.Data))]
	}
	if s.strikes(LostWrite) {
		c.Moved = len(c.Data)
		return nil
	}
	if s.strikes(WriteFlip) {
		c.Data = slices.Clone(c.Data)
		s.flip(c.Data)
	}
	return c.Do()
}

// space shows the machine's drive as a large and empty one, whatever else is on it.
func (s *System) space(c *vfs.Call) error {
	err := c.Do()
	if s.options.FS == (vfs.OS{}) {
		c.Space.TotalBytes, c.Space.FreeBytes = 1<<40, 1<<40
	}
	if s.suffers(Full, c.Path) {
		c.Space.FreeBytes = 0
	}
	return err
}

func (s *System) flip(b []byte) { b[s.intN(len(b))] ^= 1 << s.intN(8) }
