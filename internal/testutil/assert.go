package testutil

import (
	"bytes"
	"errors"
	"maps"
	"slices"
	"strings"
	"testing"
)

// Check requires that err is nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Must is Check for a call with a result: Must(dev.Alloc(kind, size))(t).
func Must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		Check(t, err)
		return value
	}
}

// Equal requires that got, which is described by what, is want.
func Equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// WantBytes requires that got is want, and names the first byte that differs.
func WantBytes(t testing.TB, got, want []byte) {
	t.Helper()
	if bytes.Equal(got, want) {
		return
	}
	for i := range min(len(got), len(want)) {
		if got[i] != want[i] {
			t.Fatalf("byte %d of %d is %d, want %d", i, len(want), got[i], want[i])
		}
	}
	t.Fatalf("got %d bytes, want %d", len(got), len(want))
}

// WantError requires that err wraps want, and that its message has each of words. A nil want requires a nil err.
func WantError(t testing.TB, err, want error, words ...string) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
	if len(words) > 0 {
		WantFailure(t, err, words...)
	}
}

// WantErrorOf is WantError for the result of what.
func WantErrorOf(t testing.TB, what string, err, want error) {
	t.Helper()
	WantErrors(t, want, map[string]error{what: err})
}

// WantOneOf requires that err wraps one of allowed. The test goes on if it does not, so any goroutine may call it.
func WantOneOf(t testing.TB, err error, allowed ...error) {
	t.Helper()
	if !slices.ContainsFunc(allowed, func(sentinel error) bool { return errors.Is(err, sentinel) }) {
		t.Errorf("got error %v, want one of %v", err, allowed)
	}
}

// WantFailure requires an error of any kind, whose message has each of words.
func WantFailure(t testing.TB, err error, words ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, want one that names %q", words)
	}
	WantWords(t, err.Error(), words...)
}

// WantErrors requires that each of the named errors wraps want. It reports all that do not.
func WantErrors(t testing.TB, want error, cases map[string]error) {
	t.Helper()
	wrong := false
	for _, name := range slices.Sorted(maps.Keys(cases)) {
		if err := cases[name]; !errors.Is(err, want) {
			t.Errorf("%s: got error %v, want %v", name, err, want)
			wrong = true
		}
	}
	if wrong {
		t.FailNow()
	}
}

// WantWords requires that text has each of words.
func WantWords(t testing.TB, text string, words ...string) {
	t.Helper()
	for _, word := range words {
		if !strings.Contains(text, word) {
			t.Fatalf("%q does not name %q", text, word)
		}
	}
}

// OrPanic is Must for code that has no test at hand, or runs on another goroutine.
func OrPanic[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// ErrOf returns the error of a call that has a result too.
func ErrOf[T any](_ T, err error) error { return err }
