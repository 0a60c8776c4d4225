package trace

import (
	"fmt"
	"io"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/telpher-io/telpher/internal/testutil"
)

func lineOf(bytes int) string {
	const start, end = `{"hash_ids": [1], "text": "`, `"}`
	return start + strings.Repeat("x", bytes-len(start)-len(end)) + end
}

// A reader that searched the whole line again after each read would go through 8 TiB here, and never end.
func TestALongLineMayTrickleIn(t *testing.T) {
	trickle := iotest.OneByteReader(strings.NewReader(lineOf(4<<20) + "\n"))
	requests := testutil.Must(parse(trickle, MaxLineBytes, MaxReferences))(t)
	testutil.Equal(t, "references", References(requests), 1)
}

func TestTheLimitOnALineIsExact(t *testing.T) {
	const limit = 1 << 17
	for _, ending := range []string{"", "\n", "\r\n"} {
		testutil.Must(parse(strings.NewReader(lineOf(limit)+ending), limit, 1))(t)
		_, err := parse(strings.NewReader(lineOf(limit+1)+ending), limit, 1)
		testutil.WantFailure(t, err, "line 1: longer than 131072 bytes")
	}
}

// An endless line counts what is read of it.
type endlessLine struct{ read int }

func (e *endlessLine) Read(p []byte) (int, error) {
	clear(p)
	e.read += len(p)
	return len(p), nil
}

func TestAnEndlessLineIsRefusedAtTheLimit(t *testing.T) {
	var line endlessLine
	_, err := parse(&line, MaxLineBytes, MaxReferences)
	testutil.WantFailure(t, err, "line 1: longer than 67108864 bytes")
	testutil.Equal(t, "whole MiB read", line.read>>20, MaxLineBytes>>20)
}

func TestAFailedReadIsNotTakenForABrokenLine(t *testing.T) {
	cut := io.MultiReader(strings.NewReader(clean+`{"hash_ids": [1,`), iotest.ErrReader(io.ErrUnexpectedEOF))
	_, err := parse(cut, MaxLineBytes, MaxReferences)
	testutil.WantError(t, err, io.ErrUnexpectedEOF)
}

// The rate should not depend on the length.
func BenchmarkLongLine(b *testing.B) {
	for _, mebibytes := range []int{4, 16, 64} {
		b.Run(fmt.Sprint(mebibytes, "MiB"), func(b *testing.B) {
			line := lineOf(mebibytes << 20)
			b.SetBytes(int64(len(line)))
			for b.Loop() {
				testutil.Must(parse(strings.NewReader(line), MaxLineBytes, MaxReferences))(b)
			}
		})
	}
}
