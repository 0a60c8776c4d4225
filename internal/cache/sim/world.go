// Package sim runs the real owner, policies, format, drives and shared directory against simulated time, disks,
// network and clients. All of it is on one thread, so a seed gives the same history every time.
//
// Run makes a world from a seed and injects faults into it. The package's tests also script worlds of their own.
package sim

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"time"

	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A world is some hosts, and what lies between them.
type world struct {
	*kernel
	// script is the process of the test, and of whatever injects faults.
	script *process
	hosts  []*host
	// shared and bucket are mounted on every host.
	shared, bucket *vfs.Disk
	// sharedLimit is the most that the shared directory may take, or 0.
	sharedLimit int64
	// trace, if not nil, gets a line for each fault and each line of the owners' logs.
	trace   io.Writer
	faults  map[string]int64
	checked int64
	failure error
}

const (
	sharedMount, bucketMount = "/mnt/shared", "/mnt/bucket"
	largeDiskBytes           = 1 << 40
)

func newWorld(seed uint64) *world {
	k := &kernel{random: rand.New(rand.NewPCG(seed, 0))}
	return &world{
		kernel: k, script: &process{kernel: k}, faults: map[string]int64{},
		shared: vfs.NewDisk(largeDiskBytes, true), bucket: vfs.NewDisk(largeDiskBytes, true),
	}
}

// failf ends the simulation after this step.
func (w *world) failf(format string, args ...any) {
	if w.failure == nil {
		w.failure = fmt.Errorf("at %v, step %d: %s", w.now, w.steps, fmt.Sprintf(format, args...))
	}
}

func (w *world) tracef(format string, args ...any) {
	if w.trace != nil {
		fmt.Fprintf(w.trace, "%14v %s\n", w.now, fmt.Sprintf(format, args...))
	}
}

// play runs a script, then shuts everything down, and checks the world after every step.
func (w *world) play(script func()) (failure error) {
	defer w.halt()
	defer func() {
		if broken := recover(); broken != nil {
			w.failf("%v", broken)
			failure = w.failure
		}
	}()
	var ended time.Duration
	w.script.Go(func() {
		script()
		w.shutDown()
		ended = w.now
	})
	for w.failure == nil && w.step() {
		w.check()
		if ended > 0 && w.now > ended+time.Hour {
			w.failf("something still runs an hour after the end")
		}
	}
	if ended == 0 {
		w.failf("the script waits for what never comes")
	}
	w.checkLeaks()
	return w.failure
}

func (w *world) sleep(duration time.Duration) { w.script.sleep(duration) }

// within waits until a condition is met, and fails if that takes longer than a bound.
func (w *world) within(bound time.Duration, what string, unmet func() error) {
	for began, pause := w.now, time.Millisecond; ; pause = min(2*pause, bound/40) {
		err := unmet()
		if w.now > began+bound {
			w.failf("waited over %v for %s: %v", bound, what, err)
		}
		if err == nil || w.failure != nil {
			return
		}
		w.sleep(pause)
	}
}

// in runs work as a task of another process, and waits for it.
func (w *world) in(p *process, work func()) { w.join(w.fork(p, work)) }

// fork starts work as a task of another process.
func (w *world) fork(p *process, work func()) (done <-chan struct{}) {
	ended := make(chan struct{})
	p.Go(func() {
		work()
		w.script.soon(0, func() { close(ended) })
	})
	return ended
}

// join fails if the work has not ended after an hour.
func (w *world) join(done <-chan struct{}) {
	if !sched.AwaitFor(context.Background(), w.script, done, time.Hour) {
		w.failf("a task hangs")
	}
}

// shutDown lets every client leave, wants the owners' books exact once they are idle, and closes them.
func (w *world) shutDown() {
	for _, h := range w.hosts {
		h.mend()
		for _, c := range h.clients {
			c.proceed()
			c.disconnect()
		}
	}
	for _, h := range w.hosts {
		if r := h.run; r != nil {
			r.witness.leave()
			w.within(10*time.Minute, h.name+" to be idle", r.checkIdle)
		}
	}
	for _, h := range w.hosts {
		h.stop()
	}
}
