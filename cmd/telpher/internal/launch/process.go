package launch

import (
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"syscall"
)

// A process is a child in a session of its own, so that a terminal's signals reach it only once, through this one.
type process struct {
	*os.Process
	ended chan struct{}
	// status is as a shell gives it, once the process has ended.
	status int
}

// SignalStatus is the exit status that stands for a signal.
func SignalStatus(s syscall.Signal) int { return 128 + int(s) }

// start runs a command, which gets the signal atEnd, unless that is 0, when this process ends.
func start(command *exec.Cmd, atEnd syscall.Signal) (*process, error) {
	command.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: atEnd}
	p, started := &process{ended: make(chan struct{})}, make(chan error)
	go func() {
		// That signal comes when the thread that started the child ends.
		runtime.LockOSThread()
		defer close(p.ended)
		err := command.Start()
		p.Process = command.Process
		if started <- err; err != nil {
			return
		}
		_ = command.Wait() // The status tells.
		p.status = command.ProcessState.ExitCode()
		if status := command.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
			p.status = SignalStatus(status.Signal())
		}
	}()
	return p, <-started
}

// Signals returns those that are to be passed on. One that is ignored, as under nohup, stays so.
func Signals() <-chan os.Signal {
	signals := make(chan os.Signal, 16)
	for _, s := range []syscall.Signal{
		syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGUSR2, syscall.SIGWINCH, syscall.SIGTSTP, syscall.SIGCONT,
	} {
		if !signal.Ignored(s) {
			signal.Notify(signals, s)
		}
	}
	return signals
}

// Run runs a command to its end, passes signals on to it, and returns its exit status.
func Run(command []string, signals <-chan os.Signal) (status int, err error) {
	child := exec.Command(command[0], command[1:]...)
	child.Stdin, child.Stdout, child.Stderr = os.Stdin, os.Stdout, os.Stderr
	p, err := start(child, syscall.SIGTERM)
	if err != nil {
		return 0, err
	}
	for {
		// A signal fails only if the process has ended.
		select {
		case <-p.ended:
			return p.status, nil
		case s := <-signals:
			switch s {
			case syscall.SIGTSTP:
				// Linux drops that one for a process without a terminal.
				_, _ = syscall.Kill(-p.Pid, syscall.SIGSTOP), syscall.Kill(os.Getpid(), syscall.SIGSTOP)
			case syscall.SIGCONT:
				_ = syscall.Kill(-p.Pid, syscall.SIGCONT)
			default:
				_ = p.Signal(s)
			}
		}
	}
}

func (p *process) hasEnded() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}
