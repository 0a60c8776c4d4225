package opencl

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/opencl/cl"
)

type openclModule struct{ program cl.Program }

func (d openclDevice) LoadModule(source gpu.Source) (gpu.NativeModule, error) {
	if source.OpenCL == "" {
		return nil, gpu.Invalidf("the source has no OpenCL C")
	}
	program, err := d.context.Build(source.OpenCL)
	return openclModule{program}, openclError(err)
}

func (m openclModule) Kernel(name string) (gpu.NativeKernel, error) {
	kernel, err := m.program.Kernel(name)
	return kernel, openclError(err)
}

func (m openclModule) Close() error { return m.program.Release() }

// An openclLaunch has one argument for each parameter. Those of pointers are
// filled in when its turn comes.
type openclLaunch struct {
	queue     *openclQueue
	kernel    *cl.Kernel
	grid      gpu.Grid
	arguments []any
	pointers  []*openclPointer
}

// An openclPointer is memory that one or more parameters point to.
type openclPointer struct {
	memory     gpu.Memory
	parameters []int
	written    bool
	// staged says that OpenCL cannot point there, so the kernel gets a copy.
	staged bool
}

func (q *openclQueue) Launch(kernel gpu.NativeKernel, grid gpu.Grid, args []any) error {
	if grid.Threads > q.context.Threads {
		return gpu.Invalidf("%d threads in a block: the device takes %d", grid.Threads, q.context.Threads)
	}
	l := &openclLaunch{queue: q, kernel: kernel.(*cl.Kernel), grid: grid}
	if err := cmp.Or(l.bind(args), l.checkAliases()); err != nil {
		return err
	}
	touched := make([]gpu.Memory, len(l.pointers))
	for i, p := range l.pointers {
		touched[i] = p.memory
	}
	return q.Enqueue(l.run, touched)
}

// bind matches arguments to parameters. A local pointer takes none: it gets the
// grid's shared memory.
func (l *openclLaunch) bind(args []any) error {
	l.arguments = make([]any, len(l.kernel.Parameters))
	var open []int
	for i, parameter := range l.kernel.Parameters {
		if parameter.Local {
			l.arguments[i] = cl.LocalBytes(max(l.grid.SharedBytes, 1))
		} else {
			open = append(open, i)
		}
	}
	if len(l.arguments) > len(open)+1 {
		return gpu.Invalidf("the kernel has %d local pointers, but a grid has one shared memory", len(l.arguments)-len(open))
	}
	if len(args) != len(open) {
		return gpu.Invalidf("%d arguments for %d parameters", len(args), len(open))
	}
	for n, i := range open {
		if !l.bindOne(i, args[n]) {
			return gpu.Invalidf("argument %d is a %T, for a parameter of type %s", n, args[n], l.kernel.Parameters[i].Type)
		}
	}
	return nil
}

func (l *openclLaunch) bindOne(i int, arg any) (fits bool) {
	parameter := l.kernel.Parameters[i]
	memory, isMemory := gpu.MemoryIn(arg)
	switch {
	case isMemory == parameter.Value:
		return false
	case !isMemory:
		value, _ := binary.Append(nil, binary.LittleEndian, arg) // Launch checked the type
		l.arguments[i] = value
		return l.kernel.Accepts(i, value) == nil
	case memory.Size() == 0:
		l.arguments[i] = cl.Buffer(0)
	default:
		p := l.pointerTo(memory)
		p.parameters, p.written = append(p.parameters, i), p.written || !parameter.ReadOnly
	}
	return true
}

func (l *openclLaunch) pointerTo(memory gpu.Memory) *openclPointer {
	for _, p := range l.pointers {
		if p.memory == memory {
			return p
		}
	}
	s, context := openclSpanOf(memory), l.queue.context
	direct := s.openclMemory != nil && s.context == context &&
		(s.buffer == 0 || s.offset == 0 || s.offset%context.SubBufferAlignment == 0 && !s.isPart)
	l.pointers = append(l.pointers, &openclPointer{memory: memory, staged: !direct})
	return l.pointers[len(l.pointers)-1]
}

// checkAliases refuses a launch in which a copy would hide or undo a write.
func (l *openclLaunch) checkAliases() error {
	for i, a := range l.pointers {
		for _, b := range l.pointers[:i] {
			if (a.staged || b.staged) && (a.written || b.written) && a.memory.Overlaps(b.memory) {
				return gpu.Invalidf("parameters %d and %d overlap in part and are not both const: on OpenCL that needs device memory at multiples of %d bytes",
					b.parameters[0], a.parameters[0], l.queue.context.SubBufferAlignment)
			}
		}
	}
	return nil
}

func (l *openclLaunch) run() error {
	q := l.queue
	var in, out []openclCopy
	for _, p := range l.pointers {
		span := openclSpanOf(p.memory)
		argument, made, err := l.argument(p, span)
		if err != nil {
			return fmt.Errorf("parameter %d: %w", p.parameters[0], openclError(err))
		}
		if made != 0 {
			defer func() { _ = made.Release() }() // only a bad handle can fail
		}
		for _, i := range p.parameters {
			l.arguments[i] = argument
		}
		if p.staged {
			stage := openclSpan{openclMemory: &openclMemory{context: q.context, buffer: made}, size: span.size}
			if in = append(in, openclCopy{stage, span}); p.written {
				out = append(out, openclCopy{span, stage})
			}
		}
	}
	err := q.transferAll(in)
	if err == nil {
		err = q.finish(q.commands.Launch(l.kernel, l.grid.Blocks, l.grid.Threads, l.arguments))
	}
	if err == nil {
		err = q.transferAll(out)
	}
	return err
}

// argument returns what to pass, and the buffer that it made for that, if any.
func (l *openclLaunch) argument(p *openclPointer, s openclSpan) (argument any, made cl.Buffer, err error) {
	switch {
	case p.staged:
		made, err = l.queue.context.NewBuffer(s.size)
	case s.buffer == 0:
		return cl.SharedPointer(p.memory.Address()), 0, nil
	case s.offset == 0 && !l.splits(p.memory):
		return s.buffer, 0, nil
	default:
		made, err = s.buffer.Part(s.offset, s.size)
	}
	return made, made, err
}

// splits reports whether the kernel gets a sub-buffer of m's allocation. OpenCL does not define using its parent beside it.
func (l *openclLaunch) splits(m gpu.Memory) bool {
	return slices.ContainsFunc(l.pointers, func(p *openclPointer) bool { return p.memory.SameAllocation(m) && !p.staged && p.memory.Offset() > 0 })
}
