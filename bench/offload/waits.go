package offload

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	// Each of an engine's steps copies its sampled tokens to the host, and its inputs to the device.
	tokenBytes, inputBytes = 32, 128 << 10
	// probePause keeps a probe from being a load on the driver itself.
	probePause = 100 * time.Microsecond
	idleCopy   = "the same copy, with nothing else running"
)

// waits measures how long another queue's small copy waits behind a store and behind a load.
func (s *suite) waits(r *rig) error {
	toHost, err := newProbe(s.ctx, s.Device, tokenBytes, true)
	if err != nil {
		return err
	}
	defer toHost.close()
	toDevice, err := newProbe(s.ctx, s.Device, inputBytes, false)
	if err != nil {
		return err
	}
	defer toDevice.close()

	ours := make([]struct{ store, idleToHost, load, idleToDevice probings }, len(s.data))
	err = s.takeTurns(1+s.rounds(7, 2), nothing, func(i int) error {
		m, p := &ours[i], newPrompt(r.chunks())
		return steps(
			func() error { return toHost.compare(&m.store, &m.idleToHost, func() error { return r.store(p) }) },
			func() error {
				return toDevice.compare(&m.load, &m.idleToDevice, func() error { return r.loadAll(p, kvcache.RAM) })
			},
			r.checkAll)
	})
	if err != nil {
		return err
	}
	// The first round is not counted.
	for i, d := range s.data {
		m, name := &ours[i], r.title(d)
		s.compare("worst wait of 32 B to the host during store "+name, m.store[1:].worst(), "ms", idleCopy, m.idleToHost[1:].worst())
		s.compare("worst wait of 128 KiB to the device during load "+name, m.load[1:].worst(), "ms", idleCopy, m.idleToDevice[1:].worst())
	}
	return nil
}

// A probing is the copies that a probe made beside one piece of work.
type probing struct {
	copies bench.Samples
	took   time.Duration
}

func (p probing) perSecond() float64 { return float64(len(p.copies)) / p.took.Seconds() }

type probings []probing

// worst returns the longest copy in milliseconds. Its range is that of each probing's longest.
func (list probings) worst() bench.Figure {
	var longest bench.Samples
	for _, p := range list {
		longest = append(longest, slices.Max(p.copies))
	}
	figure := longest.Times(time.Millisecond)
	figure.Value = figure.Max
	return figure
}

// A probe makes one small copy after another on a queue of its own, and times each from the call until its end is seen.
type probe struct {
	ctx      context.Context
	queue    *device.Queue
	dst, src device.Memory
}

func newProbe(ctx context.Context, dev *device.Device, size int64, toHost bool) (*probe, error) {
	p := &probe{ctx: ctx}
	var errs [3]error
	p.queue, errs[0] = dev.NewQueue(device.QueueOptions{})
	p.dst, errs[1] = dev.Alloc(device.Local, size)
	p.src, errs[2] = dev.Alloc(device.Pinned, size)
	if toHost {
		p.dst, p.src = p.src, p.dst
	}
	err := errors.Join(errs[:]...)
	if err == nil {
		_, err = p.beside(nothing) // A queue's first copy is slow.
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *probe) close() {
	// What was never made is refused, and a device's failure has been reported by its use.
	_ = errors.Join(p.queue.Close(), p.dst.Free(), p.src.Free())
}

// compare probes beside work, and then beside nothing for as long, up to a second.
func (p *probe) compare(busy, idle *probings, work func() error) error {
	during, err := p.beside(work)
	if err != nil {
		return err
	}
	after, err := p.beside(func() error { time.Sleep(min(during.took, time.Second)); return nil })
	*busy, *idle = append(*busy, during), append(*idle, after)
	return err
}

func (p *probe) beside(work func() error) (m probing, err error) {
	sent, got := make([]byte, p.src.Size()), make([]byte, p.src.Size())
	_, _ = rand.Read(sent) // It never fails.
	if err := p.queue.Write(p.ctx, p.src, sent); err != nil {
		return m, err
	}
	worked, began := make(chan error, 1), time.Now()
	go func() { worked <- work() }()
	for pause := unix.NsecToTimespec(int64(probePause)); err == nil && (len(worked) == 0 || m.copies == nil); {
		err = m.copies.Time(func() error { return errors.Join(p.queue.Copy(p.dst, p.src), p.queue.Sync(p.ctx)) })
		_ = unix.Nanosleep(&pause, nil) // Go's timers can be a millisecond late, and an interrupted pause is only shorter.
	}
	m.took = time.Since(began)
	if err = errors.Join(err, <-worked, p.queue.Read(p.ctx, got, p.dst)); err == nil && !bytes.Equal(got, sent) {
		err = errors.New("a small copy moved wrong bytes")
	}
	return m, err
}
