// Package fault has the errors of package transfer, and carries them between agents.
package fault

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/limit"
)

// Package transfer documents these.
var (
	ErrInvalid     = device.ErrInvalid
	ErrClosed      = device.ErrClosed
	ErrStale       = errors.New("stale key or address")
	ErrDenied      = errors.New("access denied")
	ErrUnreachable = errors.New("peer unreachable")
	ErrNoPath      = errors.New("path unavailable")
	ErrLimit       = limit.Err
	ErrAltered     = errors.New("bytes changed on the way")
)

// MaxEncodedBytes bounds what Encode returns.
const MaxEncodedBytes = 1 << 10

// An error's code on the wire is its place here. Code 0 has no sentinel.
var codes = []error{nil, ErrInvalid, ErrStale, ErrDenied, ErrUnreachable, ErrNoPath, ErrLimit}

// Errorf wraps a sentinel with detail.
func Errorf(sentinel error, format string, args ...any) error {
	return fmt.Errorf("%w: %s", sentinel, fmt.Sprintf(format, args...))
}

// Invalidf reports a caller's mistake.
func Invalidf(format string, args ...any) error { return Errorf(ErrInvalid, format, args...) }

// Encode returns a code and the message.
func Encode(err error) []byte {
	code := max(0, slices.IndexFunc(codes, func(sentinel error) bool { return errors.Is(err, sentinel) }))
	encoded := append([]byte{byte(code)}, err.Error()...)
	return encoded[:min(len(encoded), MaxEncodedBytes)]
}

// Decode undoes Encode. It takes any bytes, and never returns nil.
func Decode(encoded []byte) error {
	if len(encoded) == 0 {
		return remoteError{text: "the peer gave no reason"}
	}
	e := remoteError{text: Printable(string(encoded[1:min(len(encoded), MaxEncodedBytes)]))}
	if int(encoded[0]) < len(codes) {
		e.sentinel = codes[encoded[0]]
	}
	return e
}

// Printable keeps a peer's text from steering a terminal.
func Printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return unicode.ReplacementChar
	}, text)
}

type remoteError struct {
	sentinel error
	text     string
}

func (e remoteError) Error() string { return e.text }
func (e remoteError) Unwrap() error { return e.sentinel }
