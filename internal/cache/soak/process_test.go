package soak

import (
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"
	"weak"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A process is a child of the test, which ends with it.
type process struct {
	*exec.Cmd
	stdin          io.Writer
	stdout, stderr testutil.Log
	exited         chan struct{}
}

// start runs a command with these variables, and none of Telpher's that the test itself was given.
func start(t *testing.T, command *exec.Cmd, env ...string) *process {
	t.Helper()
	p := &process{Cmd: command, exited: make(chan struct{})}
	for _, variable := range os.Environ() {
		if !strings.HasPrefix(variable, "TELPHER_") {
			p.Env = append(p.Env, variable)
		}
	}
	p.Env, p.Stdout, p.Stderr = append(p.Env, env...), &p.stdout, &p.stderr
	if p.SysProcAttr == nil {
		p.SysProcAttr = new(syscall.SysProcAttr)
	}
	p.SysProcAttr.Pdeathsig = syscall.SIGKILL
	p.stdin = testutil.Must(p.StdinPipe())(t)
	testutil.Check(t, p.Start())
	go func() {
		_ = p.Wait() // ProcessState tells.
		close(p.exited)
	}()
	// Weak, or the test would keep every dead process, and take that for the growth of its own client.
	unfinished := weak.Make(p)
	t.Cleanup(func() {
		if p := unfinished.Value(); p != nil {
			_ = p.Process.Kill()
			<-p.exited
		}
	})
	return p
}

// wait returns the exit status, which is -1 after a signal.
func (p *process) wait(t *testing.T) int {
	t.Helper()
	select {
	case <-p.exited:
	case <-time.After(patience):
		t.Fatalf("%s does not end:\n%s", p.Path, &p.stderr)
	}
	return p.ProcessState.ExitCode()
}

// kill sends SIGKILL to a process that must not have ended, or met a data race, by itself.
func (p *process) kill(t *testing.T) {
	t.Helper()
	_ = p.Process.Kill()
	p.wait(t)
	killed := p.ProcessState.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL
	if text := p.stderr.String(); !killed || strings.Contains(text, "DATA RACE") || strings.Contains(text, "the client ended") {
		t.Fatalf("%s: %v\n%s", p.Path, p.ProcessState, text)
	}
}

// await waits for a condition, and fails if the process ends first.
func (p *process) await(t *testing.T, condition func() error) {
	t.Helper()
	eventually(t, func() error {
		select {
		case <-p.exited:
			t.Fatalf("%s: %v\n%s", p.Path, p.ProcessState, &p.stderr)
		default:
		}
		return condition()
	})
}

// freeze returns once every thread of the process has stopped.
func (p *process) freeze(t *testing.T) {
	t.Helper()
	testutil.Check(t, p.Process.Signal(syscall.SIGSTOP))
	for err := error(unix.EINTR); errors.Is(err, unix.EINTR); {
		err = unix.Waitid(unix.P_PID, p.Process.Pid, new(unix.Siginfo), unix.WSTOPPED|unix.WEXITED|unix.WNOWAIT, nil)
	}
}

func (p *process) thaw(t *testing.T) {
	t.Helper()
	testutil.Check(t, p.Process.Signal(syscall.SIGCONT))
}

// freezeInMidWrite stops the process at a moment when it has a temporary file.
func (p *process) freezeInMidWrite(t *testing.T, dirs []string) {
	t.Helper()
	for began := time.Now(); ; time.Sleep(time.Millisecond) {
		if p.freeze(t); len(testutil.Must(chaos.Measure(dirs))(t).Temporary) > 0 {
			return
		}
		p.thaw(t)
		testutil.Check(t, want(time.Since(began) < patience, "no file is being written"))
	}
}

// usage measures the directories of a running process at one instant.
func (p *process) usage(t *testing.T, dirs []string) chaos.Usage {
	t.Helper()
	p.freeze(t)
	defer p.thaw(t)
	return testutil.Must(chaos.Measure(dirs))(t)
}
