package vfs

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
)

// eachFS runs a test on every implementation, in an empty folder.
func eachFS(t *testing.T, test func(t *testing.T, system FS, dir string)) {
	t.Run("OS", func(t *testing.T) { test(t, OS{}, t.TempDir()) })
	t.Run("Faulty", func(t *testing.T) { test(t, Faulty{OS{}, (*Call).Do}, t.TempDir()) })
	t.Run("Mem", func(t *testing.T) {
		system := NewMem(NewDisk(1<<30, false), time.Now)
		testutil.Check(t, system.MakeDir("/a/b"))
		test(t, system, "/a/b")
	})
}

func TestFiles(t *testing.T) {
	eachFS(t, func(t *testing.T, system FS, dir string) {
		a, b := dir+"/a", dir+"/b"
		testutil.Check(t, WriteFile(system, a, unix.O_CREAT|unix.O_EXCL, []byte("first")))
		testutil.Check(t, WriteFile(system, a, 0, []byte("W")))
		testutil.Check(t, WriteFile(system, b, unix.O_CREAT, []byte("replaced")))
		old := testutil.Must(system.Open(b, unix.O_RDONLY))(t)
		defer old.Close()
		testutil.Check(t, errors.Join(system.Rename(a, b), system.Touch(b)))
		testutil.Equal(t, "content", string(testutil.Must(ReadFile(system, b, 100))(t)), "Wirst")
		testutil.Equal(t, "what is left of a replaced file", testutil.Must(ReadFull(old, make([]byte, 100), 2))(t), 6)
		info := testutil.Must(system.Stat(b))(t)
		testutil.Equal(t, "a regular file of 5 bytes", info.Regular && info.Bytes == 5, true)
		testutil.Equal(t, "its volume", info.Volume, testutil.Must(system.Stat(dir))(t).Volume)
		testutil.Equal(t, "names", strings.Join(testutil.Must(system.List(dir))(t), " "), "b")

		testutil.WantError(t, WriteFile(system, b, unix.O_CREAT|unix.O_EXCL, nil), fs.ErrExist, b)
		testutil.WantError(t, system.MakeDir(b+"/c"), unix.ENOTDIR)
		testutil.WantError(t, system.Remove(dir), unix.EISDIR)
		testutil.Check(t, system.Remove(b))
		testutil.WantErrors(t, fs.ErrNotExist, map[string]error{
			"open": testutil.ErrOf(system.Open(b, unix.O_RDONLY)), "create": WriteFile(system, b+"/c", unix.O_CREAT, nil),
			"stat": testutil.ErrOf(system.Stat(b)), "list": testutil.ErrOf(system.List(b)), "space": testutil.ErrOf(system.Space(b)),
			"resolve": testutil.ErrOf(system.Resolve(b)), "rename": system.Rename(b, a), "remove": system.Remove(b), "touch": system.Touch(b),
		})
	})
}

func TestLocks(t *testing.T) {
	eachFS(t, func(t *testing.T, system FS, dir string) {
		first, second := testutil.Must(system.LockDir(dir, false))(t), testutil.Must(system.LockDir(dir, false))(t)
		first()
		testutil.WantError(t, testutil.ErrOf(system.LockDir(dir, true)), ErrLocked)
		second()
		defer testutil.Must(system.LockDir(dir, true))(t)()
		testutil.WantError(t, testutil.ErrOf(system.LockDir(dir, false)), ErrLocked)
	})
}

func TestADiskFillsAndTears(t *testing.T) {
	disk := NewDisk(40*blockBytes, false)
	system, data := NewMem(disk, time.Now), bytes.Repeat([]byte{1}, 2*blockBytes)
	for n := range 20 {
		if testutil.Check(t, WriteFile(system, fmt.Sprint("/", n), unix.O_CREAT, data)); n == 9 {
			disk.Sync()
		}
	}
	testutil.WantError(t, WriteFile(system, "/more", unix.O_CREAT, data), unix.ENOSPC)
	torn, changed := disk.CutPower(rand.New(rand.NewPCG(1, 1))), [2]int{}
	for n := range 20 {
		if got, _ := ReadFile(system, fmt.Sprint("/", n), len(data)); !bytes.Equal(got, data) {
			changed[n/10]++
		}
	}
	testutil.Equal(t, "changed files, among the synced and the others", changed, [2]int{0, max(torn, 1)})
}
