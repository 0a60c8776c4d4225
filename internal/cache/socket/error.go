package socket

import (
	"context"
	"errors"
	"syscall"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const maxErrorBytes = 8 << 10

// sentinels survive the socket: bit i+1 of an error's mask says that it wraps sentinels[i].
var sentinels = []error{
	proto.ErrNotFound, proto.ErrCorrupt, proto.ErrDropped, proto.ErrInvalid,
	proto.ErrLimit, proto.ErrUnavailable, proto.ErrClosed, context.DeadlineExceeded,
}

// A serverError reads as the original did, and wraps the same sentinels and errno.
type serverError struct {
	text    string
	wrapped []error
}

func (e *serverError) Error() string   { return e.text }
func (e *serverError) Unwrap() []error { return e.wrapped }

// error codes a mask, whose lowest bit is set if there is an error, and then an errno and a text.
func (c *codec) error(p *error) {
	var mask uint32
	var errno syscall.Errno
	var text string
	if *p != nil {
		mask, text = 1, (*p).Error()
		errors.As(*p, &errno)
		for i, sentinel := range sentinels {
			if errors.Is(*p, sentinel) {
				mask |= 2 << i
			}
		}
	}
	if number(c, 4, &mask); mask == 0 {
		return
	}
	number(c, 4, &errno)
	if c.text(&text, maxErrorBytes); !c.reading {
		return
	}
	decoded := &serverError{text: text}
	for i, sentinel := range sentinels {
		if mask&(2<<i) != 0 {
			decoded.wrapped = append(decoded.wrapped, sentinel)
		}
	}
	if errno != 0 {
		decoded.wrapped = append(decoded.wrapped, errno)
	}
	*p = decoded
}
