package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
)

// standIn tells its process and its arguments, and each signal. The tests of the connectors run real engines.
const standIn = `#!/bin/sh
for name in HUP INT QUIT USR1; do trap "echo $name" $name; done
trap 'exit 42' TERM
echo $$ "$@"
# For a command in the foreground the shell uses vfork, in which it cannot be stopped.
while :; do sleep 0.02 & wait; done
`

type launched struct {
	*exec.Cmd
	lines  *bufio.Scanner
	engine int
	socket string
	log    lockedText
}

type lockedText struct {
	mu   sync.Mutex
	text strings.Builder
}

func (l *lockedText) Write(b []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.text.Write(b)
}

func (l *lockedText) has(text string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return strings.Contains(l.text.String(), text)
}

func launchEngine(t *testing.T, flags ...string) *launched {
	return launchWith(t, (*exec.Cmd).Start, flags...)
}

func launchWith(t *testing.T, start func(*exec.Cmd) error, flags ...string) *launched {
	engine := filepath.Join(t.TempDir(), "vllm")
	testutil.Check(t, os.WriteFile(engine, []byte(standIn), 0o600))
	l := &launched{Cmd: exec.Command("telpher", append(append([]string{"run"}, flags...), "--", "sh", engine, "serve", "a model")...)}
	l.Stderr, l.lines = io.MultiWriter(t.Output(), &l.log), bufio.NewScanner(testutil.Must(l.StdoutPipe())(t))
	testutil.Check(t, start(l.Cmd))
	t.Cleanup(func() {
		_, _ = l.Process.Signal(syscall.SIGCONT), l.Process.Signal(syscall.SIGTERM)
		_ = l.Wait()
	})
	told := regexp.MustCompile(`^(\d+) serve a model --kv-transfer-config .*"server":"file://([^"]+)"`).FindStringSubmatch(l.line())
	if told == nil {
		t.Fatalf("the engine says %q", l.lines.Text())
	}
	testutil.Must(fmt.Sscan(told[1], &l.engine))(t)
	l.socket = told[2]
	t.Cleanup(func() {
		for _, suffix := range []string{".sock.lock", ".start", ".users", ".log"} {
			os.Remove(strings.TrimSuffix(l.socket, ".sock") + suffix)
		}
	})
	return l
}

func (l *launched) line() string {
	l.lines.Scan()
	return l.lines.Text()
}

func (l *launched) status() int {
	_ = l.Wait()
	return l.ProcessState.ExitCode()
}

// server returns the process that listens, or 0.
func (l *launched) server() int {
	fd, _ := syscall.Socket(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	defer syscall.Close(fd)
	if syscall.Connect(fd, &syscall.SockaddrUnix{Name: l.socket}) != nil {
		return 0
	}
	return int(testutil.OrPanic(syscall.GetsockoptUcred(fd, syscall.SOL_SOCKET, syscall.SO_PEERCRED)).Pid)
}

// stateOf returns a letter such as T for stopped, and Z for a process that has ended.
func stateOf(pid int) string {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	_, rest, _ := strings.Cut(string(stat), ") ")
	return (rest + "Z")[:1]
}

func TestRunPassesSignalsAndTheStatusOn(t *testing.T) {
	l := launchEngine(t, "--ram=3MiB", "--dir", t.TempDir())
	session := testutil.Must(socket.Dial(t.Context(), l.socket))(t)
	testutil.Equal(t, "the server's RAM", session.Caps().RAMBytes, 3<<20)
	session.Close()
	server := l.server()
	for name, sent := range map[string]syscall.Signal{"HUP": syscall.SIGHUP, "INT": syscall.SIGINT, "QUIT": syscall.SIGQUIT, "USR1": syscall.SIGUSR1} {
		if sent == syscall.SIGHUP && signal.Ignored(sent) {
			continue
		}
		testutil.Check(t, l.Process.Signal(sent))
		testutil.Equal(t, "the engine's signal", l.line(), name)
	}
	testutil.Check(t, l.Process.Signal(syscall.SIGTSTP))
	testutil.Eventually(t, "both to stop", func() bool { return stateOf(l.engine)+stateOf(l.Process.Pid) == "TT" })
	testutil.Check(t, l.Process.Signal(syscall.SIGCONT))
	testutil.Equal(t, "the server", l.server(), server)
	testutil.Check(t, l.Process.Signal(syscall.SIGTERM))
	testutil.Equal(t, "status", l.status(), 42)
	testutil.Equal(t, "the server's state", stateOf(server), "Z")
}

func TestRunRestartsItsServer(t *testing.T) {
	l := launchEngine(t, "--ram=1MiB", "--socket", servertest.SocketPath(t))
	first := l.server()
	testutil.Check(t, syscall.Kill(first, syscall.SIGKILL))
	testutil.Eventually(t, "another server", func() bool { now := l.server(); return now != 0 && now != first })
	testutil.Check(t, syscall.Kill(l.engine, syscall.SIGKILL))
	testutil.Equal(t, "status", l.status(), 128+9)
}

func TestRunRestartsASuccessorAsItWas(t *testing.T) {
	l := launchEngine(t, "--ram=1MiB", "--dir", t.TempDir())
	successor := exec.Command("telpher", "serve", "--replace", "--socket", l.socket, "--ram", "2MiB")
	testutil.Check(t, successor.Start())
	testutil.Eventually(t, "run to know of it", func() bool { return l.log.has(fmt.Sprint("pid=", successor.Process.Pid, " socket")) })
	testutil.Check(t, successor.Process.Kill())
	_ = successor.Wait()
	testutil.Eventually(t, "another server", func() bool { return l.server() != 0 })
	session := testutil.Must(socket.Dial(t.Context(), l.socket))(t)
	defer session.Close()
	testutil.Equal(t, "its RAM", session.Caps().RAMBytes, 2<<20)
}

func TestRunsWithOtherDirectoriesBothStart(t *testing.T) {
	dir := t.TempDir()
	first := launchEngine(t, "--ram=1MiB", "--dir", dir)
	server := first.server()
	second := launchEngine(t, "--ram=1MiB", "--dir", dir, "--dir", t.TempDir())
	testutil.Eventually(t, "a warning", func() bool { return second.log.has("goes without the directory " + dir) })
	testutil.Equal(t, "the first's server", first.server(), server)
}

func TestAKilledRunLeavesNothingInTheWay(t *testing.T) {
	flags := []string{"--ram=1MiB", "--dir", t.TempDir()}
	l := launchEngine(t, flags...)
	server := l.server()
	testutil.Check(t, l.Process.Kill())
	testutil.Eventually(t, "both to end", func() bool { return stateOf(l.engine)+stateOf(server) == "ZZ" })
	if launchEngine(t, flags...).server() == 0 {
		t.Error("the next has no server")
	}
}

func TestRunsWithTheSameFlagsShareAServer(t *testing.T) {
	dir := t.TempDir()
	first, second := launchEngine(t, "--ram=1MiB", "--dir", dir), launchEngine(t, "--dir", dir+"/", "--ram", "1024KiB")
	testutil.Equal(t, "the socket", second.socket, first.socket)
	if other := launchEngine(t, "--ram=1MiB", "--dir", t.TempDir()); other.socket == first.socket {
		t.Error("a run with another directory shares it too")
	}
	guest := launchEngine(t, "--server", first.socket)
	testutil.Check(t, guest.Process.Signal(syscall.SIGTERM))
	server := first.server()
	if guest.status(); first.server() != server || server == 0 {
		t.Error("a run has stopped another's server")
	}
}

// stop returns once nothing writes to the run's output any more.
func (l *launched) stop(t *testing.T, signal syscall.Signal) {
	testutil.Check(t, l.Process.Signal(signal))
	l.status()
}

func TestAServerOutlivesItsRunWhileOthersUseIt(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		t.Run(signal.String(), func(t *testing.T) {
			t.Parallel()
			flags := []string{"--ram=1MiB", "--dir", t.TempDir()}
			first, second := launchEngine(t, flags...), launchEngine(t, flags...)
			server := first.server()
			first.stop(t, signal)
			// Longer than a server stays when it is unused.
			if testutil.Poll(3*time.Second, func() bool { return stateOf(server) == "Z" }) {
				t.Fatal("the second has lost its server")
			}
			testutil.Equal(t, "the second's server", second.server(), server)
			second.stop(t, syscall.SIGTERM)
			testutil.Eventually(t, "the server to end", func() bool { return stateOf(server) == "Z" })
			testutil.WantWords(t, string(testutil.Must(os.ReadFile(launch.LogPath(first.socket)))(t)), "the last engine has left", "stopping")
		})
	}
}

func TestARunComesBackToTheServerThatItLeftForAGuest(t *testing.T) {
	t.Parallel()
	flags := []string{"--ram=1MiB", "--socket", servertest.SocketPath(t)}
	first := launchEngine(t, flags...)
	server, guest := first.server(), testutil.Must(socket.Dial(t.Context(), first.socket))(t)
	defer guest.Close()
	first.stop(t, syscall.SIGTERM)
	testutil.Equal(t, "the guest's server", first.server(), server)
	second := launchEngine(t, flags...)
	testutil.Eventually(t, "it to take the RAM over", func() bool { return second.log.has("took over") })
	guest.Close()
	second.stop(t, syscall.SIGTERM)
	testutil.Eventually(t, "the server to end", func() bool { return second.server() == 0 })
}

// startInSandbox starts a command for which SO_PEERCRED succeeds, and names no process.
func startInSandbox(command *exec.Cmd) error {
	const load, jumpIfEqual, answer = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_RET
	const callNumber, thirdArgument = 0, 32
	filter := []unix.SockFilter{
		{Code: load, K: callNumber}, {Code: jumpIfEqual, K: unix.SYS_GETSOCKOPT, Jf: 3},
		{Code: load, K: thirdArgument}, {Code: jumpIfEqual, K: unix.SO_PEERCRED, Jf: 1},
		{Code: answer, K: unix.SECCOMP_RET_ERRNO}, {Code: answer, K: unix.SECCOMP_RET_ALLOW},
	}
	started := make(chan error)
	go func() {
		runtime.LockOSThread() // The filter ends with the thread.
		err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
		program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
		if _, _, errno := unix.Syscall(unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(program))); errno != 0 {
			err = errno
		} else {
			err = errors.Join(err, command.Start())
		}
		started <- err
	}()
	return <-started
}

func TestRunWhereTheKernelDoesNotNameTheListener(t *testing.T) {
	flags := []string{"--ram=1MiB", "--dir", t.TempDir()}
	first, second := launchWith(t, startInSandbox, flags...), launchWith(t, startInSandbox, flags...)
	process := fmt.Sprintf("%s (process %d)", first.socket, first.server())
	testutil.Eventually(t, "both to know the server", func() bool {
		return first.log.has("has started a server at "+process) && second.log.has("is using the server at "+process)
	})
	second.stop(t, syscall.SIGTERM)
}
