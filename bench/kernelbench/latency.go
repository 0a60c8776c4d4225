package kernelbench

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
)

const (
	messageBytes = 4 << 10
	relaunching  = "end the kernel, post from the host, launch again"
	// The two sides take turns, so that a change in the machine's speed meets both.
	turns = 4
)

var messageGrid = device.Grid{Blocks: 1, Threads: messageBytes / (2 * wordBytes)}

// An exchange is messages in lockstep, to a receiver's kernel that runs throughout.
type exchange struct {
	*runner
	path
	request                 *transfer.KernelRequest
	handle                  uint64
	sent, got, checked, age device.Memory
}

// timings are each message's age when the receiver saw its signal, and each run's time for a step.
type timings struct{ ages, steps bench.Samples }

// latencies adds the rows of a put and its signal, and returns what a step takes when the host posts it.
func (r *runner) latencies(p path) (relaunch time.Duration, err error) {
	e := &exchange{runner: r, path: p}
	var errs [5]error
	e.sent, errs[0] = r.source.Memory().Slice(0, messageBytes)
	e.got, errs[1] = r.target.Memory().Slice(0, messageBytes)
	e.checked, errs[2] = r.device.Alloc(device.Local, wordBytes)
	e.age, errs[3] = r.device.Alloc(device.Pinned, int64(r.steps)*wordBytes)
	e.request, e.handle, errs[4] = r.prepare(p, messageBytes, 1, 0)
	if err := cmp.Or(errs[:]...); err != nil {
		return 0, err
	}
	// Between messages there is time for the last signal's answer to come back, or for the proxy to fall asleep.
	const brief, long, longer = 200 * time.Microsecond, 20 * time.Millisecond, 100 * time.Millisecond
	err = e.untilSeen("", r.steps/turns, brief, relaunching, e.postFromHost)
	if err == nil && p.demanded == transfer.InProcess {
		err = e.untilSeen(", beside the bare driver", r.steps/turns, brief, "end the kernel, call the driver's copy and fill, launch again", e.callTheDriver)
	} else if err == nil {
		err = e.untilSeen(", after 20 ms of silence", max(r.steps/turns/50, 1), long, relaunching, e.postFromHost)
		if err == nil {
			err = e.untilSeen(", after 100 ms of silence", max(r.steps/turns/125, 1), longer, relaunching, e.postFromHost)
		}
	}
	if err != nil {
		return 0, err
	}
	ours, theirs, err := e.race(r.steps/turns, 0, e.postFromHost)
	if err != nil {
		return 0, err
	}
	r.add(p, "4 KiB and a signal, a step in lockstep", ours.steps.In(time.Microsecond), "µs", relaunching, theirs.steps.In(time.Microsecond))
	return theirs.steps.Median(), e.request.Close(r.ctx)
}

// A baseline sends messages from the host, each after a kernel has worked on it.
type baseline func(steps int, work time.Duration) error

func (e *exchange) untilSeen(condition string, steps int, work time.Duration, baselineName string, fromHost baseline) error {
	ours, theirs, err := e.race(steps, work, fromHost)
	if err == nil {
		e.add(e.path, "4 KiB and a signal, until seen"+condition, ours.ages.In(time.Microsecond), "µs", baselineName, theirs.ages.In(time.Microsecond))
	}
	return err
}

func (e *exchange) race(steps int, work time.Duration, fromHost baseline) (ours, theirs timings, err error) {
	for range turns {
		if err := e.run(&ours, steps, func() error { return e.launch(e.handle, 0, steps, work) }); err != nil {
			return ours, theirs, err
		}
		if err := e.run(&theirs, steps, func() error { return fromHost(steps, work) }); err != nil {
			return ours, theirs, err
		}
	}
	return ours, theirs, nil
}

func (e *exchange) run(t *timings, steps int, send func() error) error {
	clear(e.age.Bytes())
	if err := e.clear(e.signals.Memory(), e.checked, e.got); err != nil {
		return err
	}
	if err := e.receiving.Launch(e.kernels["receive"], messageGrid, uint32(steps), e.signals.Memory(), e.got, e.checked, e.age, e.failure); err != nil {
		return err
	}
	began := time.Now()
	if err := cmp.Or(send(), e.await(e.sending), e.await(e.receiving), e.request.Flush(e.ctx)); err != nil {
		return err
	}
	t.steps = append(t.steps, time.Since(began)/time.Duration(steps))
	for step, age := range words(e.age)[:steps] {
		if age == 0 {
			return fmt.Errorf("message %d was wrong when its signal was seen", step)
		}
		t.ages = append(t.ages, time.Duration(age))
	}
	return nil
}

func (e *exchange) launch(handle uint64, first, steps int, work time.Duration) error {
	return e.sending.Launch(e.kernels["send"], messageGrid, handle, uint32(first), uint32(steps), uint64(work), e.checked, e.sent, e.failure)
}

// postFromHost launches the next kernel while the signal is on its way.
func (e *exchange) postFromHost(steps int, work time.Duration) error {
	err := e.launch(0, 0, 1, work)
	for step := 1; step <= steps && err == nil; step++ {
		if err = cmp.Or(e.await(e.sending), e.complete(e.request.Put(e.ctx, transfer.Selection{}, transfer.PostOptions{}))); err != nil {
			break
		}
		signal := e.FetchAdd(e.ctx, e.signals.Key(), 0, 1)
		if step < steps {
			err = e.launch(0, step, 1, work)
		}
		err = cmp.Or(e.complete(signal), err)
	}
	return err
}

// callTheDriver is the least that a host can do, with no request at all. Its signal is a plain store.
func (e *exchange) callTheDriver(steps int, work time.Duration) error {
	signal, err := e.signals.Memory().Slice(0, 4)
	for step := 0; step < steps && err == nil; step++ {
		err = cmp.Or(e.launch(0, step, 1, work), e.await(e.sending),
			e.sending.Copy(e.got, e.sent), e.sending.Fill(signal, binary.LittleEndian.AppendUint32(nil, uint32(step+1))))
	}
	return err
}
