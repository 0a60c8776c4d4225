package socket

import (
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

// kept returns the keeper of a new socket, in a folder of its own. Only the test makes it tick.
func kept(t *testing.T) (k *keeper, folder string) {
	t.Chdir(t.TempDir()) // That path could be too long for a socket.
	testutil.Check(t, os.Mkdir("run", 0o700))
	testutil.Check(t, os.Chmod("run", 0o710))
	l := testutil.Must(Listen(t.Context(), "run/socket", ""))(t)
	t.Cleanup(l.Close)
	return &keeper{Listener: l, log: slog.New(slog.DiscardHandler)}, "run"
}

func (k *keeper) ticks(t *testing.T, n int) {
	for range n {
		k.tick(t.Context())
	}
}

func wantReachable(t *testing.T, l *Listener) {
	t.Helper()
	testutil.Check(t, l.Reachable())
	defer testutil.Must(net.Dial("unix", l.path))(t).Close()
	testutil.Must(l.accept())(t).Close()
}

func TestARemovedSocketIsPutBack(t *testing.T) {
	k, _ := kept(t)
	accepted := make(chan error)
	go func() {
		conn, err := k.accept()
		if err == nil {
			conn.Close()
		}
		accepted <- err
	}()
	testutil.Check(t, os.Remove(k.path))
	testutil.WantFailure(t, k.Reachable(), k.path)
	k.ticks(t, 1)
	wantMode(t, k.path, 0o600)
	defer testutil.Must(net.Dial("unix", k.path))(t).Close()
	testutil.Check(t, <-accepted)

	k.Close()
	k.ticks(t, successorTicks+1)
	_, err := os.Lstat(k.path)
	testutil.WantError(t, err, fs.ErrNotExist)
}

func wantMode(t *testing.T, path string, want fs.FileMode) {
	t.Helper()
	testutil.Equal(t, "the mode of "+path, testutil.Must(os.Stat(path))(t).Mode().Perm(), want)
}

func TestARemovedFolderIsPutBackIfNoServerWantsIt(t *testing.T) {
	k, folder := kept(t)
	testutil.Check(t, os.RemoveAll(folder))
	k.ticks(t, successorTicks)
	testutil.WantFailure(t, k.Reachable(), k.path)
	k.ticks(t, 1)
	wantReachable(t, k.Listener)
	wantMode(t, folder, 0o710)
	testutil.Equal(t, "holds the new lock", k.holdsLock(), true)
}

func TestAPathIsLeftToASuccessorAndItsRestarts(t *testing.T) {
	for sign, hideOtherSign := range map[string]func(*Listener){
		"its lock":   (*Listener).withdraw,
		"its socket": func(l *Listener) { os.Remove(l.lockPath()) },
	} {
		t.Run("known by "+sign, func(t *testing.T) {
			k, folder := kept(t)
			testutil.Check(t, os.RemoveAll(folder))
			for range 2 {
				successor := testutil.Must(Listen(t.Context(), k.path, ""))(t)
				hideOtherSign(successor)
				k.ticks(t, successorTicks+5)
				successor.Close()
				k.ticks(t, successorTicks)
				testutil.WantFailure(t, k.Reachable(), k.path)
			}
			k.ticks(t, 1)
			wantReachable(t, k.Listener)
		})
	}
}

func TestASuccessorThatFailedToStartLeavesThePathFree(t *testing.T) {
	k, folder := kept(t)
	testutil.Check(t, os.RemoveAll(folder))
	testutil.Must(Listen(t.Context(), k.path, ""))(t).Close()
	k.ticks(t, successorTicks+1)
	wantReachable(t, k.Listener)
}

func TestARefusedServerIsNoSuccessor(t *testing.T) {
	k, _ := kept(t)
	testutil.Check(t, os.Remove(k.lockPath()))
	testutil.WantError(t, testutil.ErrOf(Listen(t.Context(), k.path, "")), errTaken)
	testutil.Check(t, os.Remove(k.path))
	k.ticks(t, successorTicks+1)
	wantReachable(t, k.Listener)
}

func TestAMovedSocketGoesOnWorkingWhereItIs(t *testing.T) {
	k, _ := kept(t)
	testutil.Check(t, os.Rename(k.path, "moved"))
	k.ticks(t, successorTicks+1)
	testutil.WantFailure(t, k.Reachable(), k.path)
	defer testutil.Must(net.Dial("unix", "moved"))(t).Close()
	testutil.Must(k.accept())(t).Close()
}

func TestASecondServerIsRefusedEvenWithoutTheLockFile(t *testing.T) {
	k, _ := kept(t)
	testutil.Check(t, os.Remove(k.lockPath()))
	_, err := Listen(t.Context(), k.path, "")
	testutil.WantError(t, err, errTaken, k.path)
	wantReachable(t, k.Listener)

	// The lock file that the refused server left is no successor's.
	k.ticks(t, 1)
	testutil.Check(t, os.Remove(k.path))
	k.ticks(t, 1)
	wantReachable(t, k.Listener)
}

func TestAnotherUsersFolderIsNotListenedIn(t *testing.T) {
	k, folder := kept(t)
	testutil.Check(t, os.RemoveAll(folder))
	testutil.Check(t, os.Mkdir(folder, 0o755))
	testutil.Need(t, "root", os.Chown(folder, 65534, 65534))
	k.ticks(t, successorTicks+1)
	testutil.Equal(t, "files in it", len(testutil.Must(filepath.Glob(folder+"/*"))(t)), 0)
}

func TestAServerWithAFullBacklogKeepsItsPath(t *testing.T) {
	k, _ := kept(t)
	testutil.Check(t, os.Remove(k.lockPath()))
	conn, err := net.Dial("unix", k.path)
	for ; err == nil; conn, err = net.Dial("unix", k.path) {
		conn.Close()
	}
	testutil.WantError(t, err, syscall.EAGAIN)
	testutil.WantError(t, testutil.ErrOf(Listen(t.Context(), k.path, "")), errTaken)
	testutil.Check(t, k.Reachable())
}

func TestASymlinkInTheFoldersPlaceIsJudgedByItsOwnerToo(t *testing.T) {
	k, folder := kept(t)
	testutil.Check(t, os.RemoveAll(folder))
	testutil.Check(t, os.Mkdir("ours", 0o700))
	testutil.Check(t, os.Symlink("ours", folder))
	testutil.Need(t, "root", os.Lchown(folder, 65534, 65534))
	k.ticks(t, successorTicks+1)
	testutil.Equal(t, "files behind another user's link", len(testutil.Must(os.ReadDir("ours"))(t)), 0)

	testutil.Check(t, os.Lchown(folder, os.Geteuid(), -1))
	k.ticks(t, 1)
	wantReachable(t, k.Listener)
}
