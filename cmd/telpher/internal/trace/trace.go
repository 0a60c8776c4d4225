// Package trace reads request traces in Mooncake's format: one JSON object a
// line, whose "hash_ids" name the request's chunks in order.
package trace

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	// StandardInput is the path that stands for it.
	StandardInput = "-"
	// MaxLineBytes is the longest line that is read.
	MaxLineBytes = 64 << 20
	// MaxReferences limits the chunks that a trace names, repeats included, and its requests.
	MaxReferences = 1 << 28
)

// A Request is one prompt.
type Request struct {
	// Chunks names the prompt's chunks, head first. An id stands for a chunk
	// together with everything before it.
	Chunks []uint64
}

// References counts the chunks that the requests name, repeats included.
func References(requests []Request) int {
	n := 0
	for _, r := range requests {
		n += len(r.Chunks)
	}
	return n
}

// Read reads the trace in a file, which may be compressed with gzip.
func Read(path string) (requests []Request, err error) {
	f := os.Stdin
	if path != StandardInput {
		if f, err = os.Open(path); err != nil {
			return nil, fmt.Errorf("reading the trace: %w", err)
		}
		defer f.Close()
	}
	text, err := decompressed(bufio.NewReader(f))
	if err == nil {
		requests, err = parse(text, MaxLineBytes, MaxReferences)
	}
	if err != nil {
		return nil, fmt.Errorf("trace %q: %w", path, err)
	}
	return requests, nil
}

// decompressed goes by the first bytes, since a pipe has no name.
func decompressed(r *bufio.Reader) (io.Reader, error) {
	if start, _ := r.Peek(2); string(start) == "\x1f\x8b" {
		return gzip.NewReader(r)
	}
	return r, nil
}

func parse(r io.Reader, maxLineBytes, maxReferences int) ([]Request, error) {
	lines := lineReader{source: bufio.NewReader(transform.NewReader(r, unicode.BOMOverride(transform.Nop))), maxBytes: maxLineBytes}
	var requests []Request
	for number, references := 1, 0; ; number++ {
		line, err := lines.next()
		switch {
		case errors.Is(err, io.EOF) && len(requests) == 0:
			return nil, errors.New("it holds no request")
		case errors.Is(err, io.EOF):
			return requests, nil
		case errors.Is(err, errLongLine):
			return nil, fmt.Errorf("line %d: longer than %d bytes", number, maxLineBytes)
		case err != nil:
			return nil, err
		}
		if line = bytes.TrimSpace(line); len(line) == 0 {
			continue
		}
		chunks, err := parseLine(line)
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", number, err)
		}
		if references += max(len(chunks), 1); references > maxReferences {
			return nil, fmt.Errorf("line %d: more than %d chunk references: split the trace", number, maxReferences)
		}
		requests = append(requests, Request{Chunks: chunks})
	}
}

func parseLine(line []byte) ([]uint64, error) {
	if line[0] != '{' && !utf8.Valid(line) {
		return nil, errors.New("it is not text; gzip is read, and anything else can be unpacked into a pipe to -")
	} else if line[0] != '{' {
		return nil, fmt.Errorf(`want one JSON object a line, such as {"hash_ids": [0, 1]}, but found %.24q`, line)
	}
	var request struct {
		IDs json.RawMessage `json:"hash_ids"`
	}
	if err := json.Unmarshal(line, &request); err != nil {
		return nil, fmt.Errorf("want one whole JSON object a line: %w", err)
	}
	if request.IDs == nil {
		return nil, errors.New(`"hash_ids" is missing`)
	}
	if request.IDs[0] != '[' {
		return nil, fmt.Errorf(`"hash_ids" is %.24q, not a list of integers`, request.IDs)
	}
	return parseIDs(bytes.TrimSpace(request.IDs[1 : len(request.IDs)-1]))
}

// parseIDs reads the inside of a valid JSON list. Ids are often hashes, which
// some writers print signed and others unsigned, so no one Go type decodes them.
func parseIDs(list []byte) ([]uint64, error) {
	if len(list) == 0 {
		return nil, nil
	}
	ids := make([]uint64, 0, bytes.Count(list, []byte(","))+1)
	for field := range bytes.SplitSeq(list, []byte(",")) {
		field = bytes.TrimSpace(field)
		id, err := strconv.ParseUint(string(field), 10, 64)
		if err != nil {
			signed, err := strconv.ParseInt(string(field), 10, 64)
			if err != nil {
				return nil, fmt.Errorf(`item %d of "hash_ids" is %.24q, not a 64-bit integer`, len(ids)+1, field)
			}
			id = uint64(signed)
		}
		ids = append(ids, id)
	}
	return ids, nil
}
