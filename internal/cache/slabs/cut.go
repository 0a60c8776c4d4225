package slabs

import (
	"iter"
	"math/bits"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

// The limits of a slab. A loader expects the cut that they give, so they are part of the format.
const (
	// CutBytes is one pass of a full block of a GPU's threads, at two bytes an element.
	CutBytes = 128 << 10
	// CutPages is how many pages' addresses such a block keeps at hand.
	CutPages = 256
)

// A Cut divides a part into slabs. Each is a run of one tensor's pages, or a piece of one page.
// In a described part each layer's head counts as a tensor, and each of its rows as a page.
type Cut struct {
	// Heads is zero for opaque pages.
	Heads Heads
	// Blocks is the number of pages that each tensor has in the part, and Count that of all slabs.
	Blocks, Count int
	// PlainBytes is the part's size, and PaddedBytes that of its slabs if none shrinks.
	PlainBytes, PaddedBytes int64

	slabBytes int64
	tensors   []tensorCut
}

type tensorCut struct {
	firstSlab             int
	offset                int64
	pageBytes, pieceBytes int64
	// A slab has pages pages, or a page has pieces slabs: one of them is 1.
	pages, pieces int
}

// A Slab is the same range of each of a run of pages.
type Slab struct {
	// Number counts through the part, and Offset is the slab's place in the plain bytes.
	Number int
	Offset int64
	// FirstPage counts the chunk's blocks.
	FirstPage, Pages  int
	InPage, PageBytes int64
}

// Bytes returns the slab's plain size.
func (s Slab) Bytes() int64 { return int64(s.Pages) * s.PageBytes }

// NewCut cuts a chunk of blocks, whose tensors have pages of these sizes, into slabs
// of up to slabBytes. That is a multiple of 16, and CutBytes for what is to be kept.
func NewCut(pageBytes []int64, blocks int, slabBytes int64) *Cut {
	return newCut(Heads{}, pageBytes, blocks, slabBytes)
}

// NewHeadCut is NewCut for a described part.
func NewHeadCut(h Heads, slabBytes int64) *Cut {
	return newCut(h, slices.Repeat([]int64{int64(h.RowBytes)}, int(h.Layers*h.Heads)), int(h.Tokens), slabBytes)
}

// Short returns the cut of a part that has only the first so many of each tensor's pages.
func (c *Cut) Short(blocks int) *Cut {
	heads, pageBytes := c.Heads, make([]int64, len(c.tensors))
	for i := range pageBytes {
		pageBytes[i] = c.tensors[i].pageBytes
	}
	if heads != (Heads{}) {
		heads.Tokens = uint32(blocks)
	}
	return newCut(heads, pageBytes, blocks, c.slabBytes)
}

func newCut(heads Heads, pageBytes []int64, blocks int, slabBytes int64) *Cut {
	c := &Cut{Heads: heads, Blocks: blocks, slabBytes: slabBytes, tensors: make([]tensorCut, len(pageBytes))}
	for i, page := range pageBytes {
		t := tensorCut{firstSlab: c.Count, offset: c.PlainBytes, pageBytes: page, pieceBytes: page, pages: 1, pieces: 1}
		if page > slabBytes {
			t.pieceBytes = Padded(evenShare(page, slabBytes))
			t.pieces = int(divideUp(page, t.pieceBytes))
			c.PaddedBytes += int64(blocks) * Padded(page)
		} else {
			t.pages = c.pagesInSlab(min(slabBytes/page, CutPages))
			c.PaddedBytes += int64(blocks/t.pages)*Padded(int64(t.pages)*page) + Padded(int64(blocks%t.pages)*page)
		}
		c.tensors[i] = t
		_, count := c.Covering(i, 0, blocks)
		c.Count += count
		c.PlainBytes += int64(blocks) * page
	}
	return c
}

// Rows go by a power of two, so that slabs start where the usual blocks do, whatever their size.
func (c *Cut) pagesInSlab(most int64) int {
	if c.Heads != (Heads{}) {
		return 1 << (bits.Len64(uint64(most)) - 1)
	}
	return int(evenShare(int64(c.Blocks), most))
}

// Step returns how many pages each of a tensor's slabs starts after the last, or 1 if they are pieces of pages.
func (c *Cut) Step(tensor int) int { return c.tensors[tensor].pages }

// Shape returns what the encoder may know of the part's slabs.
func (c *Cut) Shape(t codec.Type) codec.Shape { return t.ShapeOfRows(int(c.Heads.RowBytes)) }

func divideUp(a, b int64) int64 { return (a + b - 1) / b }

// evenShare returns the size of the shares when total is split into as few as limit allows.
func evenShare(total, limit int64) int64 { return divideUp(total, divideUp(total, limit)) }

// Covering returns the range of a tensor's slabs that hold some of the chunk's blocks.
func (c *Cut) Covering(tensor, firstBlock, blocks int) (from, to int) {
	t := &c.tensors[tensor]
	return firstBlock / t.pages * t.pieces, (firstBlock + blocks + t.pages - 1) / t.pages * t.pieces
}

// Slab returns one of a tensor's slabs.
func (c *Cut) Slab(tensor, index int) Slab {
	t := &c.tensors[tensor]
	first, inPage := index*t.pages, int64(0)
	if t.pieces > 1 {
		first, inPage = index/t.pieces, int64(index%t.pieces)*t.pieceBytes
	}
	return Slab{
		Number: t.firstSlab + index, Offset: t.offset + int64(first)*t.pageBytes + inPage,
		FirstPage: first, Pages: min(t.pages, c.Blocks-first),
		InPage: inPage, PageBytes: min(t.pieceBytes, t.pageBytes-inPage),
	}
}

// All yields the slabs in order.
func (c *Cut) All() iter.Seq[Slab] {
	return func(yield func(Slab) bool) {
		for tensor := range c.tensors {
			_, count := c.Covering(tensor, 0, c.Blocks)
			for i := range count {
				if !yield(c.Slab(tensor, i)) {
					return
				}
			}
		}
	}
}

// NewTable returns a table to which the cut's slabs have to be added.
func (c *Cut) NewTable(t codec.Type) *Table {
	table := NewTable(t, c.Count)
	table.Heads = c.Heads
	return table
}

// Codable reports whether the part has a coded form that could be shorter.
func (c *Cut) Codable() bool {
	return c.Count <= MaxSlabs && TableBytes(c.Count)+int64(c.Count)*alignment < c.PlainBytes
}

// Check refuses a table of other slabs than the cut's.
func (c *Cut) Check(t *Table) error {
	if t.Heads != c.Heads {
		return damaged("it holds %+v, where %+v is due", t.Heads, c.Heads)
	}
	if len(t.Entries) != c.Count {
		return damaged("%d slabs, where these pages make %d", len(t.Entries), c.Count)
	}
	// This is on the way to a load's first byte, so it does without Slab's divisions.
	number := 0
	for _, tensor := range c.tensors {
		full, spans, spanBytes := int64(tensor.pages)*tensor.pieceBytes, 1, int64(c.Blocks)*tensor.pageBytes
		if tensor.pieces > 1 {
			spans, spanBytes = c.Blocks, tensor.pageBytes
		}
		for range spans {
			for left := spanBytes; left > 0; left, number = left-full, number+1 {
				if stated := int64(t.Entries[number].PlainBytes); stated != min(left, full) {
					return damaged("slab %d stands for %d bytes, where these pages make it %d", number, stated, min(left, full))
				}
			}
		}
	}
	return nil
}
