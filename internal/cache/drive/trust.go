package drive

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A trust is the users and groups that may be able to write a chunk, since whoever can decides what a model sees.
//
// Folders are checked once, so that a mistake is refused with its remedy. Each file is checked as it
// is read, so that nothing rests on the folders staying in place, and their parents need no check.
type trust struct{ users, groups []uint32 }

// ownTrust has root and this process's user, and the group of each.
func ownTrust() *trust {
	t := &trust{users: []uint32{0, uint32(os.Geteuid())}, groups: []uint32{0}}
	if hasPrivateGroup() {
		t.groups = append(t.groups, uint32(os.Getegid()))
	}
	return t
}

// hasPrivateGroup goes by number or by name, as the systems do that then set a umask of 002.
func hasPrivateGroup() bool {
	if os.Geteuid() == os.Getegid() {
		return true
	}
	account, accountErr := user.LookupId(strconv.Itoa(os.Geteuid()))
	group, groupErr := user.LookupGroupId(strconv.Itoa(os.Getegid()))
	return accountErr == nil && groupErr == nil && account.Username == group.Name
}

// doubt says who else can write to a file or folder, or returns "". A nil trust doubts nothing.
func (t *trust) doubt(info vfs.Info) string {
	switch {
	case t == nil:
	case !slices.Contains(t.users, info.Owner):
		return fmt.Sprintf("it belongs to user %d, and this process is user %d's", info.Owner, os.Geteuid())
	case info.Mode&unix.S_IWOTH != 0:
		return fmt.Sprintf("every user can write to it (mode %04o)", info.Mode)
	case info.Mode&unix.S_IWGRP != 0 && !slices.Contains(t.groups, info.Group):
		return fmt.Sprintf("group %d can write to it (mode %04o)", info.Group, info.Mode)
	}
	return ""
}

// guarded returns the folder for reading chunks that will be served.
func (d *Drive) guarded() Folder {
	folder := d.Folder
	folder.trust = d.trusted.Load()
	return folder
}

// makePrivateFolders checks each folder before it makes the next one within it.
func (d *Drive) makePrivateFolders(progress func()) error {
	t, folders := ownTrust(), []string{d.root}
	for shard := range format.Shards {
		folders = append(folders, d.shardPath(shard))
	}
	if d.sharer != nil {
		// The directory around these is the file server's to hand out, and often open to all.
		folders = append(folders, d.AccountsPath())
	} else if err := d.checkFolder(t, d.dir); err != nil {
		return err
	}
	for _, path := range folders {
		progress()
		if err := d.makeFolder(path); err != nil {
			return err
		}
		if err := d.checkFolder(t, path); err != nil {
			return err
		}
	}
	d.trusted.Store(t)
	return nil
}

// CheckTrust refuses what Prepare would of the folders that are there, and makes none.
func (d *Drive) CheckTrust(shared bool) (err error) {
	t := ownTrust()
	if !shared {
		err = d.checkFolder(t, d.dir)
	}
	err = cmp.Or(err, unlessGone(d.checkFolder(t, d.root)))
	for shard := 0; shard < format.Shards && err == nil; shard++ {
		err = unlessGone(d.checkFolder(t, d.shardPath(shard)))
	}
	return err
}

func (d *Drive) checkFolder(t *trust, path string) error {
	info, err := d.system.Stat(path + "/.") // The dot follows a link.
	if err != nil || t.doubt(info) == "" {
		return err
	}
	volume, isVolume, err := d.volumeOf(path, info)
	if err != nil {
		return err
	}
	if err := d.widen(t, info, volume); err != nil {
		return err
	}
	ours, remedy := slices.Contains(t.users, info.Owner), "remove it, or if you trust what it holds, run chmod -R go-w on it"
	if path == d.dir {
		// Nobody can replace another's folder in a sticky one. A volume's top is as its mounter made it, which a container cannot change.
		if ours && info.Mode&unix.S_ISVTX != 0 || isVolume && (ours || info.Mode&unix.S_IWOTH == 0) {
			return nil
		}
		remedy = "run chmod go-w on it, or name a new folder within it"
	}
	if !ours {
		remedy = "name a new folder, or run as that user, or if you trust what it holds, take it with chown -R"
	}
	if doubt := t.doubt(info); doubt != "" {
		return proto.Invalidf("another user could forge chunks in %s: %s; %s", path, doubt, remedy)
	}
	return nil
}

// widen adds to t whom a doubted folder's file system gives this process's own files to.
func (d *Drive) widen(t *trust, folder, volume vfs.Info) error {
	// Kubernetes opens all that is on a volume to the pod's fsGroup, each time it mounts it.
	const fsGroupBits = unix.S_ISGID | unix.S_IWGRP
	groups, _ := os.Getgroups()
	if volume.Mode&fsGroupBits == fsGroupBits && slices.Contains(append(groups, os.Getegid()), int(volume.Group)) {
		t.groups = append(t.groups, volume.Group)
	}
	if slices.Contains(t.users, folder.Owner) {
		return nil
	}
	// NFS makes root nobody, and SMB and FUSE may give every file to one user. Only a new file tells.
	trial := d.dir + "/.telpher" + d.tempSuffix()
	file, err := d.system.Open(trial, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
	if errors.Is(err, fs.ErrPermission) {
		return nil
	} else if err != nil {
		return err
	}
	info, err := file.Info()
	if err == nil {
		t.users = append(t.users, info.Owner)
	}
	return cmp.Or(err, file.Close(), d.system.Remove(trial))
}

// volumeOf describes the top folder of the file system that a folder is on, and reports whether that is the folder itself.
func (d *Drive) volumeOf(path string, folder vfs.Info) (top vfs.Info, itself bool, err error) {
	point, top, err := d.mountPoint(path)
	if err != nil {
		return top, false, err
	}
	// What lies above the highest folder that can be seen may be the same file system.
	_, hidden := d.plain.Stat(filepath.Dir(point))
	return top, hidden == nil && top.Inode == folder.Inode, nil
}
