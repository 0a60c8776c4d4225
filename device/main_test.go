package device_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"testing"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// The tests that go through devicetest.Each are the conformance suite: a driver
// joins it by its name in devicetest.Drivers.
func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	each  = devicetest.Each
	check = testutil.Check
	kinds = devicetest.Kinds
)

func must[T any](value T, err error) func(testing.TB) T { return testutil.Must(value, err) }

func errOf[T any](_ T, err error) error { return err }

func newQueue(t testing.TB, dev *device.Device) *device.Queue {
	t.Helper()
	return must(dev.NewQueue(device.QueueOptions{}))(t)
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(b)
	return b
}

// holding returns new memory with the given contents.
func holding(t testing.TB, q *device.Queue, kind device.Kind, contents []byte) device.Memory {
	t.Helper()
	m := must(q.Device().Alloc(kind, int64(len(contents))))(t)
	check(t, q.Write(t.Context(), m, contents))
	return m
}

func wantContents(t testing.TB, q *device.Queue, m device.Memory, want []byte) {
	t.Helper()
	got := make([]byte, m.Size())
	check(t, q.Read(t.Context(), got, m))
	if !bytes.Equal(got, want) {
		t.Fatalf("%s memory of %d bytes has the wrong contents", m.Kind(), m.Size())
	}
}

func wantErrors(t testing.TB, want error, cases map[string]error) {
	t.Helper()
	for name, err := range cases {
		if !errors.Is(err, want) {
			t.Errorf("%s: got %v, want %v", name, err, want)
		}
	}
}
