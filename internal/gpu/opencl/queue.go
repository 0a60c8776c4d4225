package opencl

import (
	"bytes"
	"cmp"
	"math/bits"
	"runtime"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/host"
	"github.com/telpher-io/telpher/internal/gpu/opencl/cl"
)

const (
	// openclBounceBytes is the step of a copy between two contexts.
	openclBounceBytes = 4 << 20
	// openclSeedBytes is about how much of a fill is written from the host, where
	// the driver cannot fill.
	openclSeedBytes = 64 << 10
	// openclPatternBytes is the longest pattern that OpenCL takes.
	openclPatternBytes = 128
	// openclMaxCommands bounds the commands that a driver holds for one queue.
	openclMaxCommands = 1024
)

// An openclQueue is a host queue whose goroutine gives each operation to the
// driver and waits for it. Order, events and failure are therefore the host
// queue's, and hold across contexts and platforms, where OpenCL's events do not.
type openclQueue struct {
	*host.Queue
	context  *cl.Context
	commands cl.Queue
}

func (d openclDevice) NewQueue(gpu.QueueOptions) (gpu.NativeQueue, error) {
	commands, err := d.context.NewQueue()
	if err != nil {
		return nil, openclError(err)
	}
	return &openclQueue{host.NewQueue(), d.context, commands}, nil
}

func (d openclDevice) WrapQueue(stream uintptr) (gpu.NativeQueue, error) {
	if stream != 0 {
		return nil, gpu.Invalidf("stream %#x: OpenCL has only stream 0, which is a new queue", stream)
	}
	return d.NewQueue(gpu.QueueOptions{})
}

func (q *openclQueue) Close() error { return cmp.Or(q.Queue.Close(), q.commands.Release()) }

func (q *openclQueue) Call(run func()) error {
	return q.Enqueue(func() error { run(); return nil })
}

// finish waits for the driver, also after a failure: earlier commands may be running.
func (q *openclQueue) finish(failure error) error {
	return openclError(cmp.Or(failure, q.commands.Finish()))
}

type openclCopy struct{ dst, src openclSpan }

func (q *openclQueue) Copy(dst, src []gpu.Memory) error {
	var onHost []host.Span
	var copies []openclCopy
	for i := 0; i < len(dst); {
		to, from := dst[i], src[i]
		for i++; i < len(dst) && dst[i].Continues(to) && src[i].Continues(from); i++ {
			to, from = to.Joined(dst[i]), from.Joined(src[i])
		}
		switch {
		case to.HostCanTouch() && from.HostCanTouch():
			onHost = append(onHost, host.Span{Dst: to.Bytes(), Src: from.Bytes()})
		case to.Size() > 0:
			copies = append(copies, openclCopy{openclSpanOf(to), openclSpanOf(from)})
		}
	}
	return q.Enqueue(func() error { return cmp.Or(q.transferAll(copies), host.CopySpans(onHost)) }, dst, src)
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
		return q.through(dst.context, func(on cl.Queue) error { return on.Write(dst.buffer, dst.offset, src.bytes) })
	case dst.bytes != nil:
		return q.through(src.context, func(on cl.Queue) error { return on.Read(dst.bytes, src.buffer, src.offset) })
	case dst.context == src.context:
		return q.through(dst.context, func(on cl.Queue) error { return on.Copy(dst.buffer, dst.offset, src.buffer, src.offset, src.size) })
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
func (q *openclQueue) through(context *cl.Context, issue func(cl.Queue) error) error {
	if context == q.context {
		return issue(q.commands)
	}
	return cmp.Or(issue(context.Service), context.Service.Finish())
}

func (q *openclQueue) Fill(dst gpu.Memory, pattern []byte) error {
	if dst.HostCanTouch() {
		return q.Queue.Fill(dst, pattern)
	}
	span, pattern := openclSpanOf(dst), bytes.Clone(pattern)
	return q.Enqueue(func() error {
		return q.finish(q.through(span.context, func(on cl.Queue) error { return openclFill(on, span, pattern) }))
	}, []gpu.Memory{dst})
}

// openclFill doubles a seed where the pattern or its place is not one that OpenCL takes.
func openclFill(on cl.Queue, dst openclSpan, pattern []byte) error {
	period := int64(len(pattern))
	if period <= openclPatternBytes && bits.OnesCount64(uint64(period)) == 1 && dst.offset%period == 0 {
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

func (q *openclQueue) Write(dst gpu.Memory, src []byte) error {
	if dst.HostCanTouch() {
		return q.Queue.Write(dst, src)
	}
	return q.transferNow(dst, openclCopy{openclSpanOf(dst), openclHostSpan(src)})
}

func (q *openclQueue) Read(dst []byte, src gpu.Memory) error {
	if src.HostCanTouch() {
		return q.Queue.Read(dst, src)
	}
	return q.transferNow(src, openclCopy{openclHostSpan(dst), openclSpanOf(src)})
}

func (q *openclQueue) transferNow(touched gpu.Memory, c openclCopy) error {
	kept, err := gpu.Keep([]gpu.Memory{touched})
	if err != nil {
		return err
	}
	defer kept.Release()
	return q.transferAll([]openclCopy{c})
}
