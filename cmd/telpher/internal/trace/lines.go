package trace

import (
	"bufio"
	"bytes"
	"errors"
	"io"
)

var errLongLine = errors.New("the line is too long")

// A lineReader looks at each byte once. A bufio.Scanner searches the whole
// line again after each read, and a pipe or a decoder gives little at a time.
type lineReader struct {
	source   *bufio.Reader
	maxBytes int
	line     []byte
}

// next returns a line without its ending, which is valid until the next call, or io.EOF after the last.
func (r *lineReader) next() ([]byte, error) {
	r.line = r.line[:0]
	for {
		piece, err := r.source.ReadSlice('\n')
		r.line = append(r.line, piece...)
		line := bytes.TrimSuffix(bytes.TrimSuffix(r.line, []byte("\n")), []byte("\r"))
		switch {
		case len(line) > r.maxBytes:
			return nil, errLongLine
		case err == nil || errors.Is(err, io.EOF) && len(r.line) > 0:
			return line, nil
		case !errors.Is(err, bufio.ErrBufferFull):
			return nil, err
		}
	}
}
