package socket_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestTheGroupCanEnterNewFoldersUnderAnyUmask(t *testing.T) {
	for _, umask := range []int{0o077, 0} {
		private := filepath.Dir(servertest.SocketPath(t))
		before := syscall.Umask(umask)
		listener, err := socket.Listen(t.Context(), private+"/a/b/s", fmt.Sprint(os.Getegid()))
		syscall.Umask(before)
		testutil.Check(t, err)
		defer listener.Close()
		for path, want := range map[string]fs.FileMode{"": 0o700, "/a": 0o755, "/a/b": 0o755, "/a/b/s": 0o660} {
			if got := testutil.Must(os.Stat(private + path))(t).Mode().Perm(); got != want {
				t.Errorf("under umask %03o, %q has mode %03o, not %03o", umask, path, got, want)
			}
		}
		if closed := listener.ClosedFolder(); closed != private {
			t.Errorf("the folder in the group's way is %q, not %q", private, closed)
		}
	}
}

func TestRoomCountsTheDescriptorsThatAClientBrings(t *testing.T) {
	listener := testutil.Must(socket.Listen(t.Context(), servertest.SocketPath(t), ""))(t)
	defer listener.Close()
	var before syscall.Rlimit
	testutil.Check(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &before))
	testutil.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: before.Max}))
	defer func() { testutil.Check(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &before)) }()
	var files []*os.File
	for fdlimit.Spare() == nil {
		file := testutil.Must(os.Open(os.DevNull))(t)
		defer file.Close()
		files = append(files, file)
	}
	files[len(files)-1].Close()
	files[len(files)-2].Close()
	testutil.WantError(t, listener.Room(), proto.ErrLimit, "128 open files")
	files[0].Close()
	testutil.Check(t, listener.Room())
}
