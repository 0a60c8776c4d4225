package arena

import (
	"context"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
)

const page = PageBytes

func TestGeometryStaysWithinTheSegmentLimit(t *testing.T) {
	for _, size := range []int64{page, minSegmentBytes, minSegmentBytes + page, 64 << 30, 3<<40 + page} {
		g := NewGeometry(size, []int{0, 2})
		last := g.Segment(len(g.Nodes) - 1)
		if len(g.Nodes) > MaxSegments || last.Offset+last.Size != size || !g.Contains(last) || g.Contains(Extent{last.Offset, last.Size + 1}) {
			t.Errorf("%d bytes: %+v", size, g)
		}
	}
}

func TestSecondMappingSharesSealedMemory(t *testing.T) {
	first, err := Create(minSegmentBytes + page)
	if err != nil {
		t.Fatal(err)
	}
	defer first.Release()
	last := first.Descriptors()[1]
	if err := unix.Ftruncate(last, 0); err == nil {
		t.Error("a segment could be shrunk")
	}
	copy(first.Slice(first.Segment(1)), "shared")
	first.Warm(t.Context(), 1)
	second, err := unix.Mmap(last, 0, page, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil || string(second[:6]) != "shared" {
		t.Errorf("the second mapping has %.6q, %v", second, err)
	}
}

func TestWarmingThatWasCancelledIsTakenUpAgain(t *testing.T) {
	const size = 16 * page
	a, err := Create(size)
	if err != nil {
		t.Fatal(err)
	}
	defer a.Release()
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	a.Warm(ended, 0)
	a.Warm(t.Context(), 0)
	if got := a.segments[0].presentBytes(); got < size {
		t.Errorf("%d of %d bytes are present", got, size)
	}
}

func TestClientLeavesTheFirstTouchToTheCreator(t *testing.T) {
	const size = 16 * page
	creator, err := Create(size)
	if err != nil {
		t.Fatal(err)
	}
	defer creator.Release()
	warmClient := func(ctx context.Context) int64 {
		fd, err := unix.Dup(creator.Descriptors()[0])
		if err != nil {
			t.Fatal(err)
		}
		client, err := Open(creator.Geometry, []*os.File{os.NewFile(uintptr(fd), "segment")})
		if err != nil {
			t.Fatal(err)
		}
		defer client.Release()
		client.Warm(ctx, 0)
		return client.segments[0].presentBytes()
	}
	brief, cancel := context.WithTimeout(t.Context(), creatorPatience/20)
	defer cancel()
	if got := warmClient(brief); got != 0 {
		t.Errorf("the client took %d bytes before the creator", got)
	}
	if got := warmClient(t.Context()); got < size {
		t.Errorf("the client took %d bytes after the creator had stalled, want %d", got, size)
	}
}

func TestAllocatorNeverOverlapsAndNeverRefusesWhatIsFree(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	g := Geometry{Bytes: 1000 * page, SegmentBytes: 300 * page, Nodes: []int{0, 1, 0, 1}}
	a, used, free := NewAllocator(g), make([]bool, 1000), g.Bytes
	mark := func(extents []Extent, want bool) (total int64) {
		for _, e := range extents {
			pages := used[e.Offset/page:][:e.Size/page]
			if !g.Contains(e) || slices.Contains(pages, want) {
				t.Fatalf("%v overlaps, or crosses a segment's end", e)
			}
			for i := range pages {
				pages[i] = want
			}
			total += e.Size
		}
		return total
	}
	var live [][]Extent
	for range 20_000 {
		if i := random.IntN(2*len(live) + 1); i < len(live) {
			free += mark(live[i], false)
			a.Free(live[i])
			live = slices.Delete(live, i, i+1)
			continue
		}
		size, node := 1+random.Int64N(page<<random.IntN(10)), random.IntN(3)-1
		need := Need{Bytes: size, LikelyBytes: random.Int64N(size + 1), Node: node}
		extents := a.AllocateLong(need)
		if extents == nil {
			extents = a.Allocate(need)
		}
		got := mark(extents, true)
		if fits := RoundUp(size) <= free; fits != (got == RoundUp(size)) || a.FreeBytes() != free-got {
			t.Fatalf("got %d for %d bytes, with %d free", got, size, free)
		}
		if extents != nil && random.IntN(2) == 0 {
			size = 1 + random.Int64N(size)
			kept := a.Trim(extents, size)
			if mark(extents, false); kept[0].Offset != extents[0].Offset {
				t.Fatalf("%v is not the start of %v", kept, extents)
			}
			if extents, got = kept, mark(kept, true); got != RoundUp(size) || a.FreeBytes() != free-got {
				t.Fatalf("%d bytes are left of a trim to %d, and %d are free of %d", got, size, a.FreeBytes(), free)
			}
		}
		live, free = append(live, extents), free-got
	}
	for _, extents := range live {
		a.Free(extents)
	}
	if all := a.Allocate(Need{Bytes: g.Bytes, Node: 0}); len(all) != len(g.Nodes) {
		t.Errorf("the empty arena is in %d pieces", len(all))
	}
}

func TestAllocatorPrefersItsNodeAndUsedSegments(t *testing.T) {
	a := NewAllocator(Geometry{Bytes: 8 * page, SegmentBytes: 2 * page, Nodes: []int{0, 1, 0, 1}})
	var offsets []int64
	for range 5 {
		offsets = append(offsets, a.Allocate(Need{Bytes: page, Node: 1})[0].Offset/page)
	}
	if want := []int64{2, 3, 6, 7, 0}; !slices.Equal(offsets, want) {
		t.Errorf("got pages %v, want %v", offsets, want)
	}
}

func TestLongAllocationLeavesShortHoles(t *testing.T) {
	a := NewAllocator(NewGeometry(4*longExtentBytes, []int{0}))
	var parts [][]Extent
	for range 8 {
		parts = append(parts, a.Allocate(Need{Bytes: longExtentBytes / 2, Node: 0}))
	}
	a.Free(parts[0])
	a.Free(parts[2])
	if got := a.AllocateLong(Need{Bytes: longExtentBytes, Node: 0}); got != nil || a.FreeBytes() != longExtentBytes {
		t.Errorf("got %v, and %d bytes are free", got, a.FreeBytes())
	}
	if got := a.Allocate(Need{Bytes: longExtentBytes, Node: 0}); len(got) != 2 {
		t.Errorf("got %v, want both holes", got)
	}
}
