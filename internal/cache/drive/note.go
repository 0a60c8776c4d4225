package drive

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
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
	file, err := f.system.Open(f.NotePath(), unix.O_RDONLY)
	if err != nil {
		return note, err
	}
	defer file.Close()
	text := make([]byte, proto.PageBytes)
	n, err := ReadFull(file, text, 0)
	if err == nil {
		_, err = fmt.Sscanf(string(text[:n]), noteFormat, &note.Token, &note.Socket)
	}
	if err != nil {
		return Note{}, pathError("read", f.NotePath(), err)
	}
	return note, nil
}

// HasOwner reports whether a process on this host has the directory to itself.
func (f Folder) HasOwner() bool {
	root, err := os.OpenFile(f.root, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return false
	}
	defer root.Close()
	return errors.Is(unix.Flock(int(root.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// leaveNote replaces an earlier owner's note with this one's, if it has one.
func (d *Drive) leaveNote() error {
	if _, err := d.system.Stat(d.NotePath()); err == nil {
		if err := d.RemoveNote(); err != nil {
			return err
		}
	}
	if d.note.Socket == "" {
		return nil
	}
	file, err := d.system.Open(d.NotePath(), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if err != nil {
		return err
	}
	defer d.measureFolder(noteSlot, d.NotePath())
	return cmp.Or(WriteFull(file, fmt.Appendf(nil, noteFormat, d.note.Token, d.note.Socket), 0), file.Close())
}

// RemoveNote is for a server that stops.
func (d *Drive) RemoveNote() error { return unlessGone(d.system.Remove(d.NotePath())) }
