// Package bufferbench measures buffers beside the driver calls that they wrap.
package bufferbench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/buffer"
	"github.com/telpher-io/telpher/device"
)

const mebibyte = 1 << 20

var blocking = buffer.Order{Block: true}

// A side is one device, reached through buffers and without them.
type side struct {
	device *device.Device
	queue  *buffer.Queue
	raw    *device.Queue
	memory device.Memory // as large as the large buffers
}

type runner struct {
	ctx         context.Context
	shared      *buffer.Context
	here, there side
	size        int64
	passes      int
	pinned      device.Memory // of here
	want, got   []byte
	rows        []bench.Row
}

// Run measures dev, and migration between it and peer. What it allocates outside
// buffers goes when the devices close.
func Run(ctx context.Context, dev, peer *device.Device, quick bool) (rows []bench.Row, err error) {
	r := &runner{ctx: ctx, size: 1024 * mebibyte, passes: 7}
	if quick {
		r.size, r.passes = 64*mebibyte, 3
	}
	if err := bench.NeedMemory(4*r.size+bench.OnHost(dev, 2*r.size)+bench.OnHost(peer, 2*r.size), quick); err != nil {
		return nil, err
	}
	if r.shared, err = buffer.NewContext([]*device.Device{dev, peer}, buffer.ContextOptions{}); err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, r.shared.Close()) }()
	if err := errors.Join(r.open(&r.here, dev), r.open(&r.there, peer)); err != nil {
		return nil, err
	}
	if r.pinned, err = dev.Alloc(device.Pinned, r.size); err != nil {
		return nil, err
	}
	r.want, r.got = make([]byte, r.size), make([]byte, r.size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(r.want) // never fails
	for _, section := range []func(*buffer.Buffer) error{r.transfers, r.migrations, r.rectangles, r.enqueues} {
		b, err := r.shared.NewBuffer(r.size, buffer.Options{})
		if err != nil {
			return nil, err
		}
		if err := errors.Join(section(b), b.Release()); err != nil {
			return nil, err
		}
	}
	return r.rows, nil
}

func (r *runner) open(s *side, dev *device.Device) (err error) {
	s.device = dev
	if s.queue, err = r.shared.NewQueue(dev, buffer.QueueOptions{}); err != nil {
		return err
	}
	if s.raw, err = dev.NewQueue(device.QueueOptions{}); err != nil {
		return err
	}
	s.memory, err = dev.Alloc(device.Local, r.size)
	return err
}

func (r *runner) add(name string, value float64, unit, baselineName string, baseline float64) {
	r.rows = append(r.rows, bench.Row{Name: name, Value: value, Unit: unit, BaselineName: baselineName, Baseline: baseline})
}

// race times the two in turn, after a pass that warms up. reset runs before each.
func (r *runner) race(reset, ours, raw func() error) (mine, theirs bench.Samples, err error) {
	for range r.passes + 1 {
		if err := cmp.Or(reset(), theirs.Time(raw), reset(), mine.Time(ours)); err != nil {
			return nil, nil, err
		}
	}
	return mine[1:], theirs[1:], nil
}

func nothing() error { return nil }

func errOf(_ *buffer.Event, err error) error { return err }

func same(got, want []byte, what string) error {
	if !bytes.Equal(got, want) {
		return fmt.Errorf("%s gave wrong bytes", what)
	}
	return nil
}

// verify checks the start of a buffer, as a side sees it.
func (r *runner) verify(s side, b *buffer.Buffer, want []byte, what string) error {
	got := r.got[:len(want)]
	clear(got)
	if _, err := s.queue.Read(r.ctx, got, b, 0, blocking); err != nil {
		return err
	}
	return same(got, want, what)
}
