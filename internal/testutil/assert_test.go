package testutil

import (
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
	"time"
)

// A witness notes an assertion's complaints in place of failing.
type witness struct {
	testing.TB
	said string
}

func (w *witness) Errorf(format string, args ...any) { w.said += fmt.Sprintf(format, args...) }
func (w *witness) Fatalf(format string, args ...any) { w.Errorf(format, args...); w.FailNow() }
func (w *witness) Fatal(args ...any)                 { w.Fatalf("%s", fmt.Sprint(args...)) }
func (w *witness) FailNow()                          { runtime.Goexit() }

func wantComplaint(t *testing.T, want string, assert func(testing.TB)) {
	t.Helper()
	w := &witness{TB: t}
	var running sync.WaitGroup
	running.Go(func() { assert(w) })
	running.Wait()
	if !strings.Contains(w.said, want) || want == "" && w.said != "" {
		t.Errorf("the assertion said %q, want %q", w.said, want)
	}
}

func TestAssertionsFailWhenTheyShould(t *testing.T) {
	wrapped := fmt.Errorf("reading a: %w", io.EOF)
	for complaint, assert := range map[string]func(testing.TB){
		"EOF":                   func(t testing.TB) { Must(1, io.EOF)(t) },
		"size: got 1, want 2":   func(t testing.TB) { Equal(t, "size", 1, 2) },
		"byte 1 of 2 is 3":      func(t testing.TB) { WantBytes(t, []byte{1, 3}, []byte{1, 2}) },
		"got 1 bytes, want 2":   func(t testing.TB) { WantBytes(t, []byte{1}, []byte{1, 2}) },
		"<nil>, want EOF":       func(t testing.TB) { WantError(t, nil, io.EOF) },
		"EOF, want <nil>":       func(t testing.TB) { WantError(t, wrapped, nil) },
		`does not name "b"`:     func(t testing.TB) { WantError(t, wrapped, io.EOF, "a", "b") },
		"Read: got error <nil>": func(t testing.TB) { WantErrorOf(t, "Read", nil, io.EOF) },
		"want one of":           func(t testing.TB) { WantOneOf(t, wrapped, io.ErrClosedPipe, io.ErrShortWrite) },
		"got no error":          func(t testing.TB) { WantFailure(t, nil) },
		"second: got error <n":  func(t testing.TB) { WantErrors(t, io.EOF, map[string]error{"first": wrapped, "second": nil}) },
		"": func(t testing.TB) {
			WantError(t, wrapped, io.EOF, "reading")
			WantErrors(t, io.EOF, map[string]error{"first": wrapped})
			WantOneOf(t, wrapped, io.ErrClosedPipe, io.EOF)
			WantBytes(t, RandomBytes(1, 9), RandomBytes(1, 9))
			Equal(t, "a poll of what never happens", Poll(time.Millisecond, func() bool { return false }), false)
		},
	} {
		wantComplaint(t, complaint, assert)
	}
}

func TestUpdatingRewritesGoldensButNotPinnedFiles(t *testing.T) {
	t.Chdir(t.TempDir())
	Check(t, os.CopyFS(".", fstest.MapFS{"go.mod": {}, "api/file": {Data: []byte("a\nc\n")}}))
	t.Setenv("TELPHER_UPDATE_GOLDENS", "")
	wantComplaint(t, "", func(t testing.TB) { Golden(t, "file", []string{"c", "a"}) })
	wantComplaint(t, "- c\n+ b\n", func(t testing.TB) { Golden(t, "file", []string{"b", "a"}) })
	t.Setenv("TELPHER_UPDATE_GOLDENS", "1")
	wantComplaint(t, "- c\n+ b\n", func(t testing.TB) { Pinned(t, "file", []string{"b", "a"}) })
	Golden(t, "file", []string{"b", "a", "b"})
	Equal(t, "the file", string(Must(os.ReadFile("api/file"))(t)), "a\nb\n")
}
