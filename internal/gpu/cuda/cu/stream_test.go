package cu

import (
	"bytes"
	"cmp"
	"testing"
	"unsafe"

	"github.com/telpher-io/telpher/internal/testutil"
)

// A new driver has every form of the batch copy, so hiding the newer ones tests
// what older drivers get.
func TestCopyBatchInEveryForm(t *testing.T) {
	testutil.Need(t, "cuda", Load())
	context, err := Retain(0)
	testutil.Check(t, err)
	defer context.Release() //nolint:errcheck // the test is over
	for _, next := range []*function{cuMemcpyBatchAsyncV2, cuMemcpyBatchAsync, {name: "one by one"}} {
		if err := context.Do(func() error { return swapHalves(t, next.name) }); err != nil {
			t.Errorf("%s: %v", next.name, err)
		}
		address := next.address
		next.address = 0
		t.Cleanup(func() { next.address = address })
	}
}

func swapHalves(t *testing.T, form string) error {
	stream, streamErr := NewStream(false)
	local, localErr := Alloc(4)
	pinned, pinnedErr := AllocPinned(4)
	if err := cmp.Or(streamErr, localErr, pinnedErr); err != nil {
		return err
	}
	text := unsafe.Slice((*byte)(unsafe.Add(nil, pinned)), 4)
	copy(text, "abcd")
	err := cmp.Or(
		stream.CopyBatch([]uintptr{local + 2, local}, []uintptr{pinned, pinned + 2}, []uintptr{2, 2}),
		stream.Copy(pinned, local, 4), stream.Synchronize())
	if !bytes.Equal(text, []byte("cdab")) {
		t.Errorf("%s: got %q", form, text)
	}
	return cmp.Or(err, stream.Destroy(), Free(local), FreePinned(pinned))
}
