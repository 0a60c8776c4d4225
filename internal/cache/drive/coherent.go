package drive

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// Coherent sees past the caches of an NFS client, which remembers for up to a minute
// that a name is missing and what a file is like. Only opening asks the server.
type Coherent struct{ vfs.FS }

// Open believes that a file is missing only once its folder has been opened.
func (c Coherent) Open(path string, flags int) (vfs.File, error) {
	file, err := c.FS.Open(path, flags)
	if !vfs.IsGone(err) {
		return file, err
	}
	if err := reopen(c.FS, filepath.Dir(path), unix.O_DIRECTORY); errors.Is(err, unix.ESTALE) {
		// That is the mount's failure, and must not pass for one file's.
		return nil, fmt.Errorf("%w: %s", unix.EIO, err.Error())
	}
	return c.FS.Open(path, flags)
}

// Stat implements vfs.FS.
func (c Coherent) Stat(path string) (vfs.Info, error) { return FreshStat(c, c.FS, path) }

// FreshStat opens a file through opener before it describes it.
func FreshStat(opener, system vfs.FS, path string) (vfs.Info, error) {
	err := reopen(opener, path, 0)
	if vfs.IsGone(err) {
		return vfs.Info{}, fs.ErrNotExist
	} else if err != nil && !errors.Is(err, unix.ELOOP) {
		return vfs.Info{}, err
	}
	return system.Stat(path)
}

func reopen(system vfs.FS, path string, flags int) error {
	file, err := system.Open(path, unix.O_RDONLY|flags)
	if err != nil {
		return err
	}
	return file.Close()
}
