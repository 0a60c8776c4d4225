// Package chaos is a file system for tests that fails at random, in every way that a drive can.
package chaos

import (
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/telpher-io/telpher/internal/cache/drive"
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

// A System wraps drive.OS. It starts calm.
type System struct {
	dirs []string
	// spell is how long a stall, an outage or a full disk lasts.
	spell time.Duration
	// changing is held for reading by whatever changes the disk, so that Usage sees one instant.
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

// New returns a system for files within dirs, whose lasting faults last for lasting.
func New(seed uint64, lasting time.Duration, dirs []string) *System {
	return &System{
		dirs: dirs, spell: lasting, random: rand.New(rand.NewPCG(seed, 0)),
		counts: map[Fault]int{}, until: map[spell]time.Time{},
	}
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

// Usage measures the directories at one instant.
func (s *System) Usage() (Usage, error) {
	s.changing.Lock()
	defer s.changing.Unlock()
	return Measure(s.dirs)
}

func (s *System) strikes(fault Fault) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	struck := s.active && s.random.IntN(Odds[fault]) == 0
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
	key := spell{fault, slices.IndexFunc(s.dirs, func(dir string) bool { return strings.HasPrefix(path+"/", dir+"/") })}
	begins := s.strikes(fault)
	s.mu.Lock()
	defer s.mu.Unlock()
	if begins {
		s.until[key] = time.Now().Add(s.spell)
	}
	return s.active && time.Now().Before(s.until[key])
}

// enter starts every call. A stalled call goes on to do its work, late.
func (s *System) enter(path string) error {
	if s.strikes(Stall) {
		time.Sleep(s.spell)
	}
	if s.suffers(Outage, path) || s.strikes(IOError) {
		return &fs.PathError{Op: "chaos", Path: path, Err: syscall.EIO}
	}
	return nil
}

// change runs a call that changes the disk, unless it is to fail.
func (s *System) change(path string, fails bool, call func() error) error {
	if err := s.enter(path); err != nil {
		return err
	} else if fails {
		return &fs.PathError{Op: "chaos", Path: path, Err: syscall.EACCES}
	}
	s.changing.RLock()
	defer s.changing.RUnlock()
	return call()
}

// Open implements drive.System. A file that is opened for reading may have been damaged meanwhile.
func (s *System) Open(path string, flags int) (opened drive.File, err error) {
	creates := flags&syscall.O_CREAT != 0
	if creates && s.suffers(Full, path) {
		return nil, syscall.ENOSPC
	}
	err = s.change(path, false, func() error {
		if !creates && s.strikes(Deleted) {
			_ = os.Remove(path)
		} else if info, err := os.Stat(path); err == nil && info.Size() > 0 && s.strikes(Truncated) {
			_ = os.Truncate(path, int64(s.intN(int(info.Size()))))
		}
		inner, err := drive.OS{}.Open(path, flags)
		if err == nil {
			opened = &file{inner, s, path}
		}
		return err
	})
	return opened, err
}

// Stat implements drive.System.
func (s *System) Stat(path string) (drive.Info, error) {
	if err := s.enter(path); err != nil {
		return drive.Info{}, err
	}
	return drive.OS{}.Stat(path)
}

// List implements drive.System.
func (s *System) List(dir string) ([]string, error) {
	if err := s.enter(dir); err != nil {
		return nil, err
	}
	return drive.OS{}.List(dir)
}

// MakeDir implements drive.System.
func (s *System) MakeDir(path string) error {
	return s.change(path, false, func() error { return drive.OS{}.MakeDir(path) })
}

// Rename implements drive.System.
func (s *System) Rename(from, to string) error {
	return s.change(from, s.strikes(BadRename), func() error { return drive.OS{}.Rename(from, to) })
}

// Remove implements drive.System.
func (s *System) Remove(path string) error {
	return s.change(path, s.strikes(BadRemove), func() error { return drive.OS{}.Remove(path) })
}

// Touch implements drive.System.
func (s *System) Touch(path string) error {
	return s.change(path, false, func() error { return drive.OS{}.Touch(path) })
}

// Space implements drive.System. It describes a large drive, which is empty unless it is full.
func (s *System) Space(path string) (drive.Space, error) {
	space := drive.Space{TotalBytes: 1 << 40, FreeBytes: 1 << 40}
	if s.suffers(Full, path) {
		space.FreeBytes = 0
	}
	return space, s.enter(path)
}
