package hostmem

import (
	"math"
	"testing"
)

func TestLedger(t *testing.T) {
	const mib = 1 << 20
	limit := int64(100 * mib)
	l := ledger{read: func() (int64, string) { return limit, "the test's limit" }}
	expect := func(size, keep int64, want string) {
		t.Helper()
		got := ""
		if err := l.admit(size, keep); err != nil {
			got = err.Error()
		}
		if got != want {
			t.Fatalf("%d bytes: got %q, want %q", size, got, want)
		}
	}
	expect(90*mib, 0, "")
	expect(91*mib, 91*mib, "91 MiB is more than 90% of the test's limit, 100 MiB")
	expect(50*mib, 50*mib, "")
	expect(50*mib, 0, "50 MiB, with the 50 MiB of this process's arenas and regions, is more than 90% of the test's limit, 100 MiB")
	if l.admit(math.MaxInt64, 0) == nil {
		t.Fatal("the largest size was admitted")
	}
	l.give(50 * mib)
	expect(90*mib, 90*mib, "")
	limit *= 2
	expect(90*mib, 0, "")
}
