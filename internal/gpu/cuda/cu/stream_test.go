package cu

import (
	"bytes"
	"cmp"
	"slices"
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
		if err := context.Do(func() error { return reverse(t, next.name) }); err != nil {
			t.Errorf("%s: %v", next.name, err)
		}
		address := next.address
		next.address = 0
		t.Cleanup(func() { next.address = address })
	}
}

// reverse takes two full calls, and one of a single copy.
func reverse(t *testing.T, form string) error {
	const size = 2*maxCallCopies + 1
	stream, streamErr := NewStream(false)
	local, localErr := Alloc(size)
	pinned, pinnedErr := AllocPinned(size)
	if err := cmp.Or(streamErr, localErr, pinnedErr); err != nil {
		return err
	}
	text, want := unsafe.Slice((*byte)(unsafe.Add(nil, pinned)), size), testutil.RandomBytes(1, size)
	copy(text, want)
	slices.Reverse(want)
	var dst, src []uintptr
	for i := range uintptr(size) {
		dst, src = append(dst, local+size-1-i), append(src, pinned+i)
	}
	err := cmp.Or(stream.CopyBatch(dst, src, slices.Repeat([]uintptr{1}, size)), stream.Copy(pinned, local, size), stream.Synchronize())
	if !bytes.Equal(text, want) {
		t.Errorf("%s: got %x, want %x", form, text, want)
	}
	return cmp.Or(err, stream.Destroy(), Free(local), FreePinned(pinned))
}
