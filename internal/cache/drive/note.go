package drive

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

const noteFormat = "%016x %q\n"

// A Note lies in a directory while a server has it, so that `telpher store` can reach that server.
type Note struct {
	// Token is the server's name for the directory. It tells the server from another at the same path.
	Token  uint64
	Socket string
}

// NotePath returns where the note lies.
func (f Folder) NotePath() string { return f.root + "/server" }

// ReadNote returns the note, which a server that was killed may have left.
func (f Folder) ReadNote() (note Note, err error) {
	text, err := vfs.ReadFile(f.system, f.NotePath(), proto.PageBytes)
	if err != nil {
		return note, err
	}
	if _, err := fmt.Sscanf(string(text), noteFormat, &note.Token, &note.Socket); err != nil {
		return Note{}, pathError("read", f.NotePath(), err)
	}
	return note, nil
}

// IsLocked reports whether a process on this host has the directory to itself.
func (f Folder) IsLocked() bool {
	unlock, err := f.system.LockDir(f.root, false)
	if err == nil {
		unlock()
	}
	return errors.Is(err, vfs.ErrLocked)
}

// HasOwner is IsLocked, but also true if a process on another host may have the directory.
func (f Folder) HasOwner() bool {
	_, unheld := f.system.Stat(f.HolderPath())
	return f.IsLocked() || unheld == nil
}

// leaveNote replaces an earlier owner's note with this one's, if it has one.
func (d *Drive) leaveNote() error {
	if _, err := d.system.Stat(d.NotePath()); err == nil {
		if err := unlessGone(d.system.Remove(d.NotePath())); err != nil {
			return err
		}
	}
	if d.note.Socket == "" {
		return nil
	}
	d.folderBytes[noteSlot].Store(proto.PageBytes)
	return vfs.WriteFile(d.system, d.NotePath(), unix.O_CREAT|unix.O_EXCL, fmt.Appendf(nil, noteFormat, d.note.Token, d.note.Socket))
}
