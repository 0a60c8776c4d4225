package host

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
)

// shareBytes is enough copying to be worth waking another core for.
const shareBytes = 512 << 10

// inParallel calls run(0) to run(n-1) on all cores. A panic becomes an error,
// and so does a fault in borrowed memory that its owner has unmapped.
func inParallel(n int, run func(i int) error) error {
	var next atomic.Int64
	work := func() (err error) {
		defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
		defer func() {
			if cause := recover(); cause != nil {
				err = fmt.Errorf("panic: %v", cause)
			}
		}()
		for err == nil {
			i := int(next.Add(1)) - 1
			if i >= n {
				break
			}
			err = run(i)
			// With every core copying, the program's other goroutines would wait to be preempted in.
			runtime.Gosched()
		}
		return err
	}
	if n <= 1 {
		return work()
	}
	var group errgroup.Group
	for range min(n, runtime.GOMAXPROCS(0)) {
		group.Go(work)
	}
	return group.Wait()
}

// A Span is one copy between ranges of equal length.
type Span struct{ Dst, Src []byte }

// CopySpans cuts the spans, taken end to end, into equal shares for the cores.
func CopySpans(spans []Span) error {
	type position struct{ span, offset int }
	var starts []position
	offset := 0
	for i, span := range spans {
		for ; offset < len(span.Src); offset += shareBytes {
			starts = append(starts, position{i, offset})
		}
		offset -= len(span.Src)
	}
	return inParallel(len(starts), func(share int) error {
		at := starts[share]
		for left := shareBytes; left > 0 && at.span < len(spans); at = (position{span: at.span + 1}) {
			span := spans[at.span]
			src := span.Src[at.offset:]
			left -= copy(span.Dst[at.offset:], src[:min(left, len(src))])
		}
		return nil
	})
}

func fillBytes(dst, pattern []byte) error {
	step := shareBytes - shareBytes%len(pattern)
	return inParallel((len(dst)+step-1)/step, func(i int) error {
		share := dst[i*step : min((i+1)*step, len(dst))]
		for filled := copy(share, pattern); filled < len(share); {
			filled += copy(share[filled:], share[:filled])
		}
		return nil
	})
}
