package buffer

import (
	"cmp"
	"iter"
	"math"
	"math/bits"
	"sort"

	"github.com/telpher-io/telpher/buffer/internal/ranges"
)

// A Rect describes a rectangular copy. Its triples are bytes, rows and slices.
// Each row that is not next to the last moves as a copy of its own.
type Rect struct {
	Region   [3]int64 // the size; none may be zero
	Dst, Src Layout
}

// A Layout places one side of a [Rect] in a buffer or a slice.
type Layout struct {
	Origin     [3]int64
	RowPitch   int64 // at least the region's width, which zero means
	SlicePitch int64 // at least the region's height times RowPitch, which zero means
}

// A shape is rows of bytes, in rising order and without overlap.
type shape struct{ offset, width, height, depth, rowPitch, slicePitch int64 }

func span(offset, size int64) shape { return shape{offset, size, 1, 1, size, size} }

func (s shape) rows() int64 { return s.height * s.depth }

func (s shape) row(i int64) ranges.Range {
	start := s.offset
	if i > 0 {
		start += i/s.height*s.slicePitch + i%s.height*s.rowPitch
	}
	return ranges.Range{Start: start, End: start + s.width}
}

func (s shape) bounds() ranges.Range {
	return ranges.Range{Start: s.offset, End: s.row(s.rows() - 1).End}
}

// gapless says whether the rows of a slice can be one row, as joined makes them.
func (s shape) gapless() bool { return s.rows() > 1 && (s.rowPitch == s.width || s.height == 1) }

func (s shape) joined() shape {
	return shape{s.offset, s.width * s.height, s.depth, 1, s.slicePitch, s.slicePitch}
}

// runs yields the bytes of the shape, in as few ranges as its pitches allow.
func (s shape) runs(yield func(ranges.Range) bool) {
	for s.gapless() {
		s = s.joined()
	}
	for i := range s.rows() {
		if !yield(s.row(i)) {
			return
		}
	}
}

func intersect(a, b ranges.Range) bool { return a.Start < b.End && b.Start < a.End }

func (s shape) touches(r ranges.Range) bool {
	first := int64(sort.Search(int(s.rows()), func(i int) bool { return s.row(int64(i)).End > r.Start }))
	return first < s.rows() && s.row(first).Start < r.End
}

func (s shape) overlaps(other shape) bool {
	if !intersect(s.bounds(), other.bounds()) {
		return false
	}
	for run := range s.runs {
		if other.touches(run) {
			return true
		}
	}
	return false
}

// A piece is one contiguous copy.
type piece struct{ dst, src, size int64 }

// pairUp matches the rows of two shapes of one region.
func pairUp(dst, src shape) iter.Seq[piece] {
	return func(yield func(piece) bool) {
		for i := range dst.rows() {
			if !yield(piece{dst.row(i).Start, src.row(i).Start, dst.width}) {
				return
			}
		}
	}
}

func checkSpan(offset, size, limit int64) (shape, error) {
	switch {
	case size == 0:
		return shape{}, detail(ErrZeroSize, "at offset %d", offset)
	case offset >= 0 && size > math.MaxInt64-offset:
		return shape{}, detail(ErrOverflow, "%d bytes at offset %d", size, offset)
	case offset < 0 || size < 0 || offset+size > limit:
		return shape{}, detail(ErrRange, "%d bytes at offset %d of %d", size, offset, limit)
	}
	return span(offset, size), nil
}

func (r Rect) check(dstSize, srcSize int64) (dst, src shape, err error) {
	if dst, err = r.Dst.check(r.Region, dstSize); err != nil {
		return dst, src, err
	}
	if src, err = r.Src.check(r.Region, srcSize); err != nil {
		return dst, src, err
	}
	for dst.gapless() && src.gapless() {
		dst, src = dst.joined(), src.joined()
	}
	return dst, src, nil
}

func (l Layout) check(region [3]int64, limit int64) (shape, error) {
	width, height, depth := region[0], region[1], region[2]
	if min(width, height, depth, l.Origin[0], l.Origin[1], l.Origin[2]) < 0 {
		return shape{}, detail(ErrRange, "region %v at origin %v", region, l.Origin)
	}
	if min(width, height, depth) == 0 {
		return shape{}, detail(ErrZeroSize, "region %v", region)
	}
	var sum checkedSum
	rowPitch := cmp.Or(l.RowPitch, width)
	if rowPitch < width {
		return shape{}, detail(ErrPitch, "rows of %d bytes at a pitch of %d", width, rowPitch)
	}
	leastPitch := sum.of(0, height, rowPitch)
	slicePitch := cmp.Or(l.SlicePitch, leastPitch)
	if slicePitch < leastPitch && !sum.overflowed {
		return shape{}, detail(ErrPitch, "slices of %d bytes at a pitch of %d", leastPitch, slicePitch)
	}
	offset := sum.of(sum.of(l.Origin[0], l.Origin[1], rowPitch), l.Origin[2], slicePitch)
	size := sum.of(sum.of(width, height-1, rowPitch), depth-1, slicePitch)
	if sum.overflowed {
		return shape{}, detail(ErrOverflow, "region %v in layout %+v", region, l)
	}
	_, err := checkSpan(offset, size, limit)
	return shape{offset, width, height, depth, rowPitch, slicePitch}, err
}

type checkedSum struct{ overflowed bool }

// of returns base + count*pitch, none of which is negative.
func (c *checkedSum) of(base, count, pitch int64) int64 {
	high, low := bits.Mul64(uint64(count), uint64(pitch))
	if high != 0 || low > uint64(math.MaxInt64-base) {
		c.overflowed = true
		return 0
	}
	return base + int64(low)
}
