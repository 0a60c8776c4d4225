package memory

import (
	"cmp"
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func gpuRig(t testing.TB) *Rig {
	return testutil.Must(newEngine(t).Rig(devicetest.Open(t, "cuda").Info().Name))(t)
}

// The host looks at the bytes at once, while the launch may still be running.
func TestALoneTileIsVisibleWhenItIsDone(t *testing.T) {
	r := gpuRig(t)
	m := testutil.Must(r.device.Alloc(device.Pinned, 4*MinTileBytes))(t)
	from, to := m.Bytes()[:2*MinTileBytes], m.Bytes()[2*MinTileBytes:]
	for round := range 2000 {
		size, shift := []int{1, 8, 100, MinTileBytes}[round%4], round%19
		clear(to)
		copy(from, slices.Repeat(binary.LittleEndian.AppendUint16(nil, uint16(round+257)), MinTileBytes))
		want := slices.Concat(make([]byte, shift), from[:size], make([]byte, len(to)-shift-size))
		tile, seen := Tile{uint64(m.Address()), uint64(m.Address()) + uint64(len(from)+shift), uint64(size)}, make(chan []byte)
		r.Express(t.Context(), slices.Values([]Tile{tile}), false, func(err error) {
			got := slices.Clone(to)
			if err != nil {
				t.Error(err)
			}
			go func() { seen <- got }()
		})
		testutil.WantBytes(t, <-seen, want)
	}
}

// BenchmarkALoneWord times the ways in which one thread can copy 8 bytes within a GPU, and learn that it has.
func BenchmarkALoneWord(b *testing.B) {
	r := gpuRig(b)
	e := &r.express
	to, from := testutil.Must(r.passingTable.Slice(0, wordBytes))(b), testutil.Must(r.passingTable.Slice(256, wordBytes))(b)
	tiles := tilesIn(e.table)[:1]
	tiles[0] = Tile{uint64(from.Address()), uint64(to.Address()), wordBytes}
	idle := func() error {
		if Spin(time.Second, func() bool { over, _ := e.queue.Idle(); return over }) {
			return nil
		}
		return e.queue.Sync(b.Context()) // A GPU that has failed is never idle.
	}
	for name, way := range map[string]func() error{
		"a kernel that tells": func() error { return e.launch(tiles) },
		"a kernel and a poll": func() error { return cmp.Or(r.launch(e.queue, e.table, 1, false), idle()) },
		"a copy and a poll":   func() error { return cmp.Or(e.queue.Copy(to, from), idle()) },
		"copies back to back": func() error { return e.queue.Copy(to, from) },
	} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				// Check would add a walk of the stack to each round.
				if err := way(); err != nil {
					b.Fatal(err)
				}
			}
			testutil.Check(b, idle())
		})
	}
}
