package testutil

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"
)

const startTimeout = 2 * time.Minute

// FreePorts returns TCP ports of loopback on which nothing listens, and which the kernel gives to nobody else while this process lives.
// A server can listen on one if it sets SO_REUSEADDR, as Go's do.
func FreePorts(n int) ([]int, error) {
	ports := make([]int, n)
	for i := range ports {
		fd, err := syscall.Socket(syscall.AF_INET, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		err = errors.Join(syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_REUSEADDR, 1), syscall.Bind(fd, &syscall.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}}))
		bound, nameErr := syscall.Getsockname(fd)
		if err := errors.Join(err, nameErr); err != nil {
			return nil, err
		}
		ports[i] = bound.(*syscall.SockaddrInet4).Port
	}
	return ports, nil
}

// FreeAddress is one of FreePorts, with its host.
func FreeAddress(t testing.TB) string {
	t.Helper()
	return fmt.Sprint("127.0.0.1:", Must(FreePorts(1))(t)[0])
}

// A Daemon is a running server. It dies with the test's process.
type Daemon struct {
	*os.Process
	exited chan struct{}
}

// StartDaemon runs cmd with its output in logFile, and waits until ready holds. ready gets the output so far.
func StartDaemon(cmd *exec.Cmd, logFile string, ready func(output string) bool) (*Daemon, error) {
	log, err := os.Create(logFile)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	started, exited := make(chan error), make(chan struct{})
	go func() {
		// The signal comes when the thread that started the process ends.
		runtime.LockOSThread()
		started <- cmd.Start()
		_ = cmd.Wait()
		close(exited)
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	p := &Daemon{cmd.Process, exited}
	for deadline := time.After(startTimeout); ; {
		var failure string
		select {
		case <-exited:
			failure = "exited"
		case <-deadline:
			failure = "did not get ready"
		case <-time.After(20 * time.Millisecond):
		}
		output, _ := os.ReadFile(logFile)
		if failure != "" {
			p.Stop()
			return nil, fmt.Errorf("%s %s:\n%s", cmd.Path, failure, output[max(0, len(output)-4000):])
		}
		if ready(string(output)) {
			return p, nil
		}
	}
}

// Stop kills the process, if it still runs, and waits for it.
func (p *Daemon) Stop() {
	_ = p.Kill()
	<-p.exited
}
