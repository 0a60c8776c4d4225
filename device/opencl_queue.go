package device

import (
	"bytes"
	"cmp"
	"math/bits"
	"runtime"

	"github.com/telpher-io/telpher/device/internal/opencl"
	"github.com/telpher-io/telpher/internal/queuehook"
)

const (
	// openclBounceBytes is the step of a copy between two contexts.
	openclBounceBytes = 4 << 20
	// openclSeedBytes is about how much of a fill is written from the host, where
	// the driver cannot fill.
	openclSeedBytes = 64 << 10
	// openclMaxCommands bounds the commands that a driver holds for one queue.
	openclMaxCommands = 1024
)

// An openclQueue is a host queue whose goroutine gives each operation to the
// driver and waits for it. Order, events and failure are therefore the host
// queue's, and hold across contexts and platforms, where OpenCL's events do not.
type openclQueue struct {
	*hostQueue
	context  *opencl.Context
	commands opencl.Queue
}

func init() {
	queuehook.Call = func(queue any, run func()) bool {
		q, ok := queue.(*Queue).native.(*openclQueue)
		return ok && queue.(*Queue).do(func() error { return q.enqueue(func() error { run(); return nil }) }) == nil
	}
}

func (d openclDevice) newQueue(QueueOptions) (nativeQueue, error) {
	commands, err := d.context.NewQueue()
	if err != nil {
		return nil, openclError(err)
	}
	return &openclQueue{newHostQueue(), d.context, commands}, nil
}

func (d openclDevice) wrapQueue(stream uintptr) (nativeQueue, error) {
	if stream != 0 {
		return nil, invalid("stream %#x: OpenCL has only stream 0, which is a new queue", stream)
	}
	return d.newQueue(QueueOptions{})
}

func (q *openclQueue) close() error { return cmp.Or(q.hostQueue.close(), q.commands.Release()) }

// finish waits for the driver, also after a failure: earlier commands may be running.
func (q *openclQueue) finish(failure error) error {
	return openclError(cmp.Or(failure, q.commands.Finish()))
}

type openclCopy struct{ dst, src openclSpan }

func (q *openclQueue) copy(dst, src []Memory) error {
	var onHost []hostSpan
	var copies []openclCopy
	for i := 0; i < len(dst); {
		to, from := dst[i], src[i]
		for i++; i < len(dst) && dst[i].continues(to) && src[i].continues(from); i++ {
			to.size, from.size = to.size+dst[i].size, from.size+src[i].size
		}
		switch {
		case to.of.bytes != nil && from.of.bytes != nil:
			onHost = append(onHost, hostSpan{to.Bytes(), from.Bytes()})
		case to.size > 0:
			copies = append(copies, openclCopy{openclSpanOf(to), openclSpanOf(from)})
		}
	}
	return q.enqueue(func() error { return cmp.Or(q.transferAll(copies), copySpans(onHost)) }, dst, src)
}

func (q *openclQueue) transferAll(copies []openclCopy) (err error) {
	for i := 0; i < len(copies) && err == nil; i++ {
		err = q.transfer(copies[i].dst, copies[i].src)
		if err != nil || i+1 == len(copies) || (i+1)%openclMaxCommands == 0 {
			err = q.finish(err)
		}
	}
	runtime.KeepAlive(copies) // the driver was using their bytes
	return err
}

// transfer starts a copy of which at least one side is in a buffer.
func (q *openclQueue) transfer(dst, src openclSpan) error {
	switch {
	case src.bytes != nil:
		return q.through(dst.context, func(on opencl.Queue) error { return on.Write(dst.buffer, dst.offset, src.bytes) })
	case dst.bytes != nil:
		return q.through(src.context, func(on opencl.Queue) error { return on.Read(dst.bytes, src.buffer, src.offset) })
	case dst.context == src.context:
		return q.through(dst.context, func(on opencl.Queue) error { return on.Copy(dst.buffer, dst.offset, src.buffer, src.offset, src.size) })
	}
	bounce := openclHostSpan(make([]byte, min(src.size, openclBounceBytes)))
	for at := int64(0); at < src.size; at += bounce.size {
		bounce = bounce.slice(0, min(bounce.size, src.size-at))
		for _, step := range []openclCopy{{bounce, src.slice(at, bounce.size)}, {dst.slice(at, bounce.size), bounce}} {
			if err := q.transferAll([]openclCopy{step}); err != nil {
				return err
			}
		}
	}
	return nil
}

// through issues commands in a context. In another device's, it waits for them.
func (q *openclQueue) through(context *opencl.Context, issue func(opencl.Queue) error) error {
	if context == q.context {
		return issue(q.commands)
	}
	return cmp.Or(issue(context.Service), context.Service.Finish())
}

func (q *openclQueue) fill(dst Memory, pattern []byte) error {
	if dst.of.bytes != nil {
		return q.hostQueue.fill(dst, pattern)
	}
	span, pattern := openclSpanOf(dst), bytes.Clone(pattern)
	return q.enqueue(func() error {
		return q.finish(q.through(span.context, func(on opencl.Queue) error { return openclFill(on, span, pattern) }))
	}, []Memory{dst})
}

// openclFill doubles a seed where the pattern or its place is not one that OpenCL takes.
func openclFill(on opencl.Queue, dst openclSpan, pattern []byte) error {
	period := int64(len(pattern))
	if bits.OnesCount64(uint64(period)) == 1 && dst.offset%period == 0 {
		return on.Fill(dst.buffer, dst.offset, dst.size, pattern)
	}
	seed := bytes.Repeat(pattern, int(min(dst.size, openclSeedBytes)/period))
	err := cmp.Or(on.Write(dst.buffer, dst.offset, seed), on.Finish())
	runtime.KeepAlive(seed)
	for filled := int64(len(seed)); filled < dst.size && err == nil; filled *= 2 {
		err = on.Copy(dst.buffer, dst.offset+filled, dst.buffer, dst.offset, min(filled, dst.size-filled))
	}
	return err
}

func (q *openclQueue) write(dst Memory, src []byte) error {
	if dst.of.bytes != nil {
		return q.hostQueue.write(dst, src)
	}
	return q.transferNow(dst, openclCopy{openclSpanOf(dst), openclHostSpan(src)})
}

func (q *openclQueue) read(dst []byte, src Memory) error {
	if src.of.bytes != nil {
		return q.hostQueue.read(dst, src)
	}
	return q.transferNow(src, openclCopy{openclHostSpan(dst), openclSpanOf(src)})
}

func (q *openclQueue) transferNow(touched Memory, c openclCopy) error {
	kept, err := keep([]Memory{touched})
	if err != nil {
		return err
	}
	defer kept.release()
	return q.transferAll([]openclCopy{c})
}
