package buffer

import (
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/device"
)

// A call that is refused changes nothing. Its error wraps one of these, or only
// [device.ErrInvalid] or [device.ErrClosed].
var (
	ErrZeroSize = invalid("zero size")
	ErrRange    = invalid("range outside the buffer")
	ErrOverflow = invalid("range overflows")
	ErrPitch    = invalid("bad pitch")         // smaller than the row or the slice
	ErrPattern  = invalid("bad pattern")       // not 1 to 4,096 bytes, or not a divisor of the size
	ErrOverlap  = invalid("ranges overlap")    // a copy onto itself, or memory that another buffer aliases or imports
	ErrFlags    = invalid("conflicting flags") // also a wider access, or Owned with part of an allocation
	ErrForeign  = invalid("of another context")
	ErrMapped   = invalid("range is mapped")
	ErrReleased = fmt.Errorf("buffer: %w", device.ErrClosed)
)

// An event's error wraps one of these, or the device's.
var (
	// ErrDependency means that the operation did not run. It wraps the cause too.
	ErrDependency = errors.New("an earlier operation failed")
	// ErrLost means that an operation failed while it was changing the only copy
	// of some bytes. They cannot be read until they are overwritten.
	ErrLost = errors.New("bytes lost to a failed operation")
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", device.ErrInvalid, fmt.Sprintf(format, args...))
}

func closed(what string) error { return fmt.Errorf("%s: %w", what, device.ErrClosed) }

func detail(sentinel error, format string, args ...any) error {
	return fmt.Errorf("%w: %s", sentinel, fmt.Sprintf(format, args...))
}
