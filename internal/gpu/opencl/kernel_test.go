package opencl

import (
	"cmp"
	"testing"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAKernelGetsNoBufferBesideItsSubBuffer(t *testing.T) {
	dev, err := gpu.Open(Driver, 0)
	testutil.Need(t, "opencl", err)
	defer dev.Close()
	context := openclSpanOf(testutil.Must(dev.Alloc(gpu.Local, 1))(t)).context
	half := context.SubBufferAlignment
	whole := testutil.Must(dev.Alloc(gpu.Local, 2*half))(t)
	first, second := testutil.Must(whole.Slice(0, half))(t), testutil.Must(whole.Slice(half, half))(t)
	for _, slices := range [][]gpu.Memory{{first}, {first, second}} {
		l := &openclLaunch{queue: &openclQueue{context: context}}
		for _, m := range slices {
			l.pointerTo(m)
		}
		argument, made, err := l.argument(l.pointers[0], openclSpanOf(first))
		if made != 0 {
			err = cmp.Or(err, made.Release())
		}
		if isParent := argument == openclSpanOf(whole).buffer; err != nil || isParent != (len(slices) == 1) {
			t.Errorf("%d slices: the first is the whole buffer: %v, %v", len(slices), isParent, err)
		}
	}
}
