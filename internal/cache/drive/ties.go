package drive

import (
	"maps"
	"sync"
)

// A Tie binds a directory to the file system that it was first found on. Without one, an unmounted
// drive would be made afresh on the file system below, unlocked and outside any cap.
type Tie struct {
	MountPoint string
	FileSystem uint64
}

// Ties has those of an owner's directories, so that they can outlast it. It is safe for concurrent use, and nil keeps none.
type Ties struct {
	mu    sync.Mutex
	byDir map[string]Tie
	// foreign says that they come from another process, which may have seen its mounts under other paths.
	foreign bool
}

// NewTies starts with those of an earlier owner, which may be nil.
func NewTies(earlier map[string]Tie, foreign bool) *Ties {
	t := &Ties{byDir: map[string]Tie{}, foreign: foreign}
	maps.Copy(t.byDir, earlier)
	return t
}

// All returns them by directory.
func (t *Ties) All() map[string]Tie {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.byDir)
}

// inherited returns the earlier owner's that is to hold for a directory which is found at a place, or nil.
func (t *Ties) inherited(dir string, now place) *place {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	was, known := t.byDir[dir]
	if !known || t.foreign && was.FileSystem == now.FileSystem {
		return nil
	}
	now.mountPoint, now.FileSystem = was.MountPoint, was.FileSystem
	return &now
}

// tieTo binds the directory to a place.
func (d *Drive) tieTo(p place) {
	if d.tie.Store(&p); d.ties != nil {
		d.ties.mu.Lock()
		defer d.ties.mu.Unlock()
		d.ties.byDir[d.dir] = Tie{p.mountPoint, p.FileSystem}
	}
}
