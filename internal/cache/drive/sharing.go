package drive

import (
	"errors"
	"fmt"
	"strconv"

	"github.com/telpher-io/telpher/internal/cache/tier"
)

// ErrShared says that a directory which one owner wants for itself is shared by others.
var ErrShared = tier.Outage(errors.New("shared between owners, so it has to be given as a shared directory (--shared-dir)"))

// AccountsPath returns the folder in which each owner of a shared directory has a file.
func (f Folder) AccountsPath() string { return f.root + "/owners" }

// AccountPath returns the path of one owner's.
func (f Folder) AccountPath(id uint32) string { return f.AccountsPath() + "/" + accountName(id) }

func accountName(id uint32) string { return fmt.Sprintf("%08x", id) }

// Accounts returns the numbers of the owners that have one.
func (f Folder) Accounts() (ids []uint32, err error) {
	names, err := f.system.List(f.AccountsPath())
	for _, name := range names {
		if id, _ := strconv.ParseUint(name, 16, 32); accountName(uint32(id)) == name {
			ids = append(ids, uint32(id))
		}
	}
	return ids, err
}

// checkUnshared returns an error that wraps ErrShared if any owner has an account, and otherwise nil.
func (f Folder) checkUnshared() error {
	if _, err := f.system.Stat(f.AccountsPath()); err != nil {
		return nil // Whatever else is wrong with the directory shows in its use.
	}
	if ids, _ := f.Accounts(); len(ids) > 0 {
		return fmt.Errorf("%w; if none of them runs any more, remove %s", ErrShared, f.AccountsPath())
	}
	return nil
}
