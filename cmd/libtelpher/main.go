// Libtelpher is the C library behind include/telpher.h. Build it with -buildmode=c-shared.
//
// The header is linked into this folder, so that the build cache sees it change.
package main

/*
#include "telpher.h"
void set_message(const char *text, size_t length);
*/
import "C"

import (
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
)

func main() {}

var errPending = errors.New("the job is still running")

var statuses = []struct {
	err    error
	status C.telpher_status
}{
	{errPending, C.TELPHER_PENDING},
	{device.ErrInvalid, C.TELPHER_INVALID},
	{device.ErrClosed, C.TELPHER_CLOSED},
	{kvcache.ErrNotFound, C.TELPHER_NOT_FOUND},
	{kvcache.ErrCorrupt, C.TELPHER_CORRUPT},
	{kvcache.ErrDropped, C.TELPHER_DROPPED},
	{kvcache.ErrLimit, C.TELPHER_LIMIT},
	{kvcache.ErrUnavailable, C.TELPHER_UNAVAILABLE},
	{device.ErrUnavailable, C.TELPHER_UNAVAILABLE},
	{transfer.ErrStale, C.TELPHER_STALE},
	{transfer.ErrDenied, C.TELPHER_DENIED},
	{transfer.ErrUnreachable, C.TELPHER_UNREACHABLE},
	{transfer.ErrNoPath, C.TELPHER_NO_PATH},
	{context.Canceled, C.TELPHER_CANCELLED},
	{context.DeadlineExceeded, C.TELPHER_DEADLINE},
}

func statusOf(err error) C.telpher_status {
	if err == nil {
		return C.TELPHER_OK
	}
	for _, s := range statuses {
		if errors.Is(err, s.err) {
			return s.status
		}
	}
	return C.TELPHER_FAILED
}

// serve runs one call from C. It stays on the caller's thread, which is where the message is kept.
func serve(call func() error) C.telpher_status {
	err := contain(call)
	status := statusOf(err)
	if status < 0 {
		text := err.Error()
		C.set_message((*C.char)(unsafe.Pointer(unsafe.StringData(text))), C.size_t(len(text)))
	}
	return status
}

// contain turns a panic, or a fault on the caller's pointers, into an error.
func contain(call func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = invalidf("an argument points to address %#x, which cannot be used", cause.Addr())
		default:
			err = fmt.Errorf("a fault in libtelpher: %v\n%s", cause, debug.Stack())
		}
	}()
	return call()
}

func invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", kvcache.ErrInvalid, fmt.Sprintf(format, args...))
}

// within returns a context that ends after a timeout, unless that is negative.
func within(timeout C.int64_t) (context.Context, context.CancelFunc) {
	if timeout < 0 {
		return context.Background(), func() {}
	}
	return context.WithTimeout(context.Background(), time.Duration(timeout))
}
