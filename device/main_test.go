package device_test

import (
	"bytes"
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
	kinds = devicetest.Kinds
)

func newQueue(t testing.TB, dev *device.Device) *device.Queue {
	t.Helper()
	return testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
}

func noise(size int) []byte { return testutil.RandomBytes(uint64(size), size) }

// holding returns new memory with the given contents.
func holding(t testing.TB, q *device.Queue, kind device.Kind, contents []byte) device.Memory {
	t.Helper()
	m := testutil.Must(q.Device().Alloc(kind, int64(len(contents))))(t)
	testutil.Check(t, q.Write(t.Context(), m, contents))
	return m
}

func wantContents(t testing.TB, q *device.Queue, m device.Memory, want []byte) {
	t.Helper()
	got := make([]byte, m.Size())
	testutil.Check(t, q.Read(t.Context(), got, m))
	if !bytes.Equal(got, want) {
		t.Fatalf("%s memory of %d bytes has the wrong contents", m.Kind(), m.Size())
	}
}
