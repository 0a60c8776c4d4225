package device

import (
	"cmp"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAKernelGetsNoBufferBesideItsSubBuffer(t *testing.T) {
	dev, err := Open("opencl")
	testutil.Need(t, "opencl", err)
	defer dev.Close()
	context := dev.native.(openclDevice).context
	half := context.SubBufferAlignment
	whole, err := dev.Alloc(Local, 2*half)
	if err != nil {
		t.Fatal(err)
	}
	defer whole.Free() //nolint:errcheck // the test is over
	first, second := Memory{whole.of, 0, half}, Memory{whole.of, half, half}
	for _, slices := range [][]Memory{{first}, {first, second}} {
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
