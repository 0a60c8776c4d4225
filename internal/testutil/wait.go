package testutil

import (
	"context"
	"testing"
	"time"
)

// Patience is how long a test waits for something that has to happen. It allows for a busy machine.
const Patience = 30 * time.Second

// Eventually polls until happened is true, and ends the test after Patience.
func Eventually(t testing.TB, what string, happened func() bool) {
	t.Helper()
	if !Poll(Patience, happened) {
		t.Fatalf("still waiting for %s after %v", what, Patience)
	}
}

// Poll reports whether happened becomes true within limit.
func Poll(limit time.Duration, happened func() bool) bool {
	for began := time.Now(); !happened(); time.Sleep(time.Millisecond) {
		if time.Since(began) > limit {
			return false
		}
	}
	return true
}

// Within returns a context that ends after limit, or with the test.
func Within(t testing.TB, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), limit)
	t.Cleanup(cancel)
	return ctx
}
