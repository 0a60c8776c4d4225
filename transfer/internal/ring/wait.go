package ring

import (
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// spinTime is how long a waiter keeps its core: a round trip is shorter.
	spinTime = 500 * time.Microsecond
	// lingerTime is how long a GPU's channel keeps its core after a command. Waking it doubles the next one's latency.
	lingerTime = 10 * time.Millisecond
	// Each yield wakes another thread, so a spinner that always yielded would take two cores.
	yieldEvery = 20 * time.Microsecond
	// A nap is a fixed share of the time waited so far, within bounds.
	napShare = 64
	// Half a nap of the idle channels' watcher is added to a command, whose whole trip takes about 100 µs.
	idleNapShare = 512
	minNap       = 10 * time.Microsecond
	maxNap       = 4 * time.Millisecond
)

// spinners counts the goroutines in spin, which may take a quarter of the cores.
var spinners, maxSpinners = new(atomic.Int32), int32(runtime.GOMAXPROCS(0) / 4)

// spin polls for a while, if a core can be spared, and reports whether ready became true.
func spin(limit time.Duration, ready func() bool) bool {
	if ready() {
		return true
	}
	defer spinners.Add(-1)
	if spinners.Add(1) > maxSpinners {
		return false
	}
	// The first yield is at once, for the goroutine that the caller may just have started.
	for began, spun, nextYield := time.Now(), time.Duration(0), time.Duration(0); spun < limit; spun = time.Since(began) {
		if spun >= nextYield {
			runtime.Gosched()
			nextYield = spun + yieldEvery
		}
		if ready() {
			return true
		}
	}
	return false
}

// waitUntil polls until ready is true or stop is closed, and reports whether it was the former.
func waitUntil(stop <-chan struct{}, ready func() bool) bool {
	began := time.Now()
	for done := spin(spinTime, ready); !done; done = ready() {
		select {
		case <-stop:
			return ready()
		default:
			nap(time.Since(began) / napShare)
		}
	}
	return true
}

// A timer wakes on time, which Go's do not in an idle process, and unlike a sleeping system call frees the processor.
type timer struct {
	fd   int
	file *os.File
}

var timers = sync.Pool{New: func() any {
	fd, _ := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC|unix.TFD_NONBLOCK) // nap copes with -1
	return &timer{fd, os.NewFile(uintptr(fd), "timer")}
}}

func nap(wanted time.Duration) {
	length, t := min(max(wanted, minNap), maxNap), timers.Get().(*timer)
	if unix.TimerfdSettime(t.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(length))}, nil) != nil {
		time.Sleep(length)
		return
	}
	var expiries [8]byte
	_, _ = t.file.Read(expiries[:]) // a failed read is only a shorter nap
	timers.Put(t)
}

// A GPU cannot wake a thread, so one goroutine polls the idle channels of the whole process, while there are any.
var idle = struct {
	sync.Mutex
	channels map[*channel]struct{}
	since    time.Time
	watching bool
}{channels: map[*channel]struct{}{}}

// sleep returns when the channel may have a command, or stop is closed. After that nobody looks at its ring.
func (c *channel) sleep(stop <-chan struct{}) {
	idle.Lock()
	idle.channels[c], idle.since = struct{}{}, time.Now()
	if !idle.watching {
		idle.watching = true
		go watchIdle()
	}
	idle.Unlock()
	select {
	case <-c.bell:
	case <-stop:
	}
	idle.Lock()
	defer idle.Unlock()
	delete(idle.channels, c)
}

func watchIdle() {
	for {
		idle.Lock()
		for c := range idle.channels {
			if c.hasCommand() {
				c.wake()
			}
		}
		idle.watching = len(idle.channels) > 0
		watching, since := idle.watching, idle.since
		idle.Unlock()
		if !watching {
			return
		}
		nap(time.Since(since) / idleNapShare)
	}
}
