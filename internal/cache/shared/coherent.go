package shared

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
)

// coherent sees past the caches of an NFS client, which remembers for up to a minute
// that a name is missing and what a file is like. Only opening asks the server.
type coherent struct{ drive.System }

// Open believes that a file is missing only once its folder has been opened.
func (c coherent) Open(path string, flags int) (drive.File, error) {
	file, err := c.System.Open(path, flags)
	if !drive.IsGone(err) {
		return file, err
	}
	if err := reopen(c.System, filepath.Dir(path), unix.O_DIRECTORY); errors.Is(err, unix.ESTALE) {
		// That is the mount's failure, and must not pass for one file's.
		return nil, fmt.Errorf("%w: %s", unix.EIO, err.Error())
	}
	return c.System.Open(path, flags)
}

func (c coherent) Stat(path string) (drive.Info, error) { return freshStat(c, c.System, path) }

// freshStat opens a file through opener before it describes it.
func freshStat(opener, system drive.System, path string) (drive.Info, error) {
	err := reopen(opener, path, 0)
	if drive.IsGone(err) {
		return drive.Info{}, fs.ErrNotExist
	} else if err != nil && !errors.Is(err, unix.ELOOP) {
		return drive.Info{}, err
	}
	return system.Stat(path)
}

func reopen(system drive.System, path string, flags int) error {
	file, err := system.Open(path, unix.O_RDONLY|flags)
	if err != nil {
		return err
	}
	return file.Close()
}
