package ucx

import (
	"encoding/binary"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

const (
	// spinTime is how long a loop goes on polling after its last work, since waking costs more than a small transfer.
	spinTime = 300 * time.Microsecond
	// yieldTurns is how many idle turns a loop takes before other goroutines get its processor.
	yieldTurns = 64
	// tick bounds the sleep of a loop that waits for something.
	tick = 10 * time.Millisecond
)

// A loop is the goroutine that owns a worker. Others reach it by posting functions.
type loop struct {
	bell    int // an eventfd
	hasMail atomic.Bool
	ended   chan struct{}

	mu             sync.Mutex
	mail           []func()
	asleep, closed bool

	spare    []func()
	stopping bool
}

// A task is what a loop runs.
type task interface {
	// step does what can be done without waiting, and reports whether there was anything.
	step() bool
	// awaits returns the worker whose events end a sleep, if any, and whether the task also has to watch the clock.
	awaits() (worker *ucp.Worker, timed bool)
	// finish is the loop's last act.
	finish()
}

func newLoop() (*loop, error) {
	bell, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	return &loop{bell: bell, ended: make(chan struct{})}, nil
}

// post has the loop run f, unless it reports that stop was called first.
func (l *loop) post(f func()) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.postLocked(f)
}

func (l *loop) postLocked(f func()) bool {
	if l.closed {
		return false
	}
	l.mail = append(l.mail, f)
	l.hasMail.Store(true)
	if l.asleep {
		l.asleep = false
		_, _ = unix.Write(l.bell, binary.NativeEndian.AppendUint64(nil, 1)) // the counter is far from full
	}
	return true
}

// stop waits until the task has finished.
func (l *loop) stop() {
	l.mu.Lock()
	l.postLocked(func() { l.stopping = true })
	l.closed = true
	l.mu.Unlock()
	<-l.ended
}

func (l *loop) run(t task) {
	var idleSince time.Time
	for idleTurns := 0; ; {
		hadMail := l.runMail()
		if l.stopping {
			break
		}
		if t.step() || hadMail {
			idleTurns = 0
			continue
		}
		switch idleTurns++; {
		case idleTurns == 1:
			idleSince = time.Now()
		case time.Since(idleSince) > spinTime:
			l.sleep(t.awaits())
		case idleTurns%yieldTurns == 0:
			runtime.Gosched()
		default:
			polling.YieldCore()
		}
	}
	t.finish()
	unix.Close(l.bell)
	close(l.ended)
}

func (l *loop) runMail() bool {
	if !l.hasMail.Load() {
		return false
	}
	l.mu.Lock()
	mail := l.mail
	l.mail = l.spare
	l.hasMail.Store(false)
	l.mu.Unlock()
	for _, f := range mail {
		f()
	}
	clear(mail)
	l.spare = mail[:0]
	return true
}

func (l *loop) sleep(worker *ucp.Worker, timed bool) {
	fds := []unix.PollFd{{Fd: int32(l.bell), Events: unix.POLLIN}}
	if worker != nil {
		switch armed, err := worker.Arm(); {
		case err != nil:
			timed = true
		case !armed:
			return
		}
		fds = append(fds, unix.PollFd{Fd: worker.Events, Events: unix.POLLIN})
	}
	timeoutMillis := -1
	if timed {
		timeoutMillis = int(tick.Milliseconds())
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.mail) > 0 {
		return
	}
	l.asleep = true
	l.mu.Unlock()
	_, _ = unix.Poll(fds, timeoutMillis) // waking early does no harm
	l.mu.Lock()
	if !l.asleep {
		_, _ = unix.Read(l.bell, make([]byte, 8)) // post has rung it
	}
	l.asleep = false
}
