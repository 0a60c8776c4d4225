package spanmover

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A model is device and pinned memory beside what each must hold.
type model struct {
	queue              *device.Queue
	local, pinned      device.Memory
	wantLocal, wantPin []byte
}

func newModel(t *testing.T, dev *device.Device, size int) *model {
	source := rand.NewChaCha8([32]byte{})
	m := &model{
		queue: testutil.Must(dev.NewQueue(device.QueueOptions{}))(t), local: testutil.Must(dev.Alloc(device.Local, int64(size)))(t),
		pinned: testutil.Must(dev.Alloc(device.Pinned, int64(size)))(t), wantLocal: make([]byte, size), wantPin: make([]byte, size),
	}
	_, _ = source.Read(m.wantLocal)
	_, _ = source.Read(m.wantPin)
	testutil.Check(t, m.queue.Write(t.Context(), m.local, m.wantLocal))
	copy(m.pinned.Bytes(), m.wantPin)
	return m
}

// span is a move of size bytes between the given offsets.
func (m *model) span(t testing.TB, direction Direction, local, pinned, size int64) Move {
	return Move{
		Direction: direction, Host: []device.Memory{testutil.Must(m.pinned.Slice(pinned, size))(t)},
		Spans: []device.Memory{testutil.Must(m.local.Slice(local, size))(t)},
	}
}

// expect does the move to the wanted bytes, the plain way.
func (m *model) expect(move Move) Move {
	var spans, extents [][]byte
	for _, span := range move.Spans {
		spans = append(spans, m.wantLocal[span.Address()-m.local.Address():][:span.Size()])
	}
	for _, extent := range move.Host {
		extents = append(extents, m.wantPin[extent.Address()-m.pinned.Address():][:extent.Size()])
	}
	from, to := spans, extents
	if move.Direction == ToDevice {
		from, to = to, from
	}
	stream := bytes.Join(from, nil)
	for _, part := range to {
		stream = stream[copy(part, stream):]
	}
	return move
}

func (m *model) verify(t *testing.T) {
	t.Helper()
	if !bytes.Equal(m.pinned.Bytes(), m.wantPin) {
		t.Fatal("pinned memory differs from the model")
	}
	got := make([]byte, len(m.wantLocal))
	if testutil.Check(t, m.queue.Read(t.Context(), got, m.local)); !bytes.Equal(got, m.wantLocal) {
		t.Fatal("device memory differs from the model")
	}
}

// randomMove stays within the roomBytes from base on, on both sides.
func (m *model) randomMove(t *testing.T, random *rand.Rand, base int64) Move {
	move := Move{Direction: Direction(random.IntN(2)), Direct: random.IntN(4) == 0}
	grain := []int64{1, 4, 16}[random.IntN(3)]
	at, left := base, int64(0)
	for range random.IntN(15) {
		size := []int64{0, 1, 15, 48, 4096, 4100, 8193, 32 << 10, 1 + random.Int64N(30_000)}[random.IntN(9)]
		at += grain * random.Int64N(16)
		move.Spans = append(move.Spans, testutil.Must(m.local.Slice(at, size))(t))
		at, left = at+size, left+size
	}
	random.Shuffle(len(move.Spans), func(i, j int) { move.Spans[i], move.Spans[j] = move.Spans[j], move.Spans[i] })
	for at = base; left > 0; {
		size := min(left, grain*random.Int64N(left+1)/2+random.Int64N(2))
		at += grain * random.Int64N(3)
		move.Host = append(move.Host, testutil.Must(m.pinned.Slice(at, size))(t))
		at, left = at+size, left-size
	}
	random.Shuffle(len(move.Host), func(i, j int) { move.Host[i], move.Host[j] = move.Host[j], move.Host[i] })
	return move
}

const roomBytes = 512 << 10
