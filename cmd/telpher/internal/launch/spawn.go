package launch

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

// A Failure is a server's end before it has answered. Without an Output, it has told the cause itself.
type Failure struct {
	Status int
	Said   string
}

func (f Failure) Error() string {
	return strings.TrimSuffix(fmt.Sprintf("the server ended with status %d: %s", f.Status, f.Said), ": ")
}

// A child is a server that this process has started.
type child struct {
	*process
	// tie is the other end of its Starter.
	tie *net.UnixConn
	// serves and loose are closed once it has begun to serve, and once it has let go of the tie.
	serves, loose chan struct{}
}

// spawn starts a server, and waits until that very one serves.
func (s *Server) spawn(ctx context.Context, settings Settings, flags ...string) error {
	args, environment := settings.command(s.Socket)
	command := exec.Command(settings.program, append(args, flags...)...)
	command.Env, command.Dir, command.Stdout, command.Stderr = environment, "/", os.Stderr, os.Stderr
	said, life := func() string { return "" }, tied
	if s.Output != "" {
		output, err := openLog(s.Output)
		if err != nil {
			return err
		}
		defer output.Close()
		logged, _ := output.Seek(0, io.SeekEnd)
		command.Stdout, command.Stderr, life = output, output, outliving
		said = func() string { return lastComplaint(io.NewSectionReader(output, logged, 1<<20)) }
	}
	command.Args = append(command.Args, "--launched="+string(life))
	started, err := startChild(command)
	if err != nil {
		return err
	}
	s.child = started
	select {
	case <-started.serves:
		s.PID = started.Pid
		return nil
	case <-started.ended:
		s.child = nil
		return Failure{started.status, said()}
	case <-time.After(startTime):
		return obstacle{fmt.Errorf("the server at %s (process %d) is still starting", s.Socket, started.Pid)}
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func startChild(command *exec.Cmd) (*child, error) {
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	ours, theirs := os.NewFile(uintptr(ends[0]), "tie"), os.NewFile(uintptr(ends[1]), "tie")
	defer ours.Close()
	defer theirs.Close()
	tie, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	command.Stdin = theirs
	c := &child{tie: tie.(*net.UnixConn), serves: make(chan struct{}), loose: make(chan struct{})}
	if c.process, err = start(command, 0); err != nil {
		tie.Close()
		return nil, err
	}
	go func() {
		defer close(c.loose)
		defer tie.Close()
		if _, err := tie.Read(make([]byte, 1)); err == nil {
			close(c.serves)
			_, _ = io.Copy(io.Discard, tie)
		}
	}()
	return c, nil
}

// lastComplaint leaves out the lines of a log, which may be another server's, unless there is nothing else.
func lastComplaint(log io.Reader) string {
	text, _ := io.ReadAll(log)
	if at := strings.LastIndex("\n"+string(text), "\ntelpher: "); at >= 0 {
		text = text[at+len("telpher: "):]
		text = []byte(strings.SplitN(string(text), "\ntime=", 2)[0])
	}
	return strings.TrimSpace(string(text))
}
