package main

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"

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
	engine := filepath.Join(t.TempDir(), "vllm")
	testutil.Check(t, os.WriteFile(engine, []byte(standIn), 0o600))
	l := &launched{Cmd: exec.Command("telpher", append(append([]string{"run"}, flags...), "--", "sh", engine, "serve", "a model")...)}
	l.Stderr, l.lines = io.MultiWriter(t.Output(), &l.log), bufio.NewScanner(testutil.Must(l.StdoutPipe())(t))
	testutil.Check(t, l.Start())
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
		for _, suffix := range []string{".sock.lock", ".start", ".users"} {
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
	testutil.Check(t, first.Process.Signal(syscall.SIGTERM))
	first.status()
	testutil.Eventually(t, "the second to start a server", func() bool { return second.server() != 0 })
}
