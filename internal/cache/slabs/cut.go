package slabs

import "iter"

// The limits of a slab of opaque pages. A loader expects the cut that they give, so they are part of the format.
const (
	// CutBytes is one pass of a full block of a GPU's threads, at two bytes an element.
	CutBytes = 128 << 10
	// CutPages is how many pages' addresses such a block keeps at hand.
	CutPages = 256
)

// A Cut divides a part of opaque pages into slabs. Each is a run of one tensor's pages, or a piece of one page.
type Cut struct {
	// Count is the number of slabs.
	Count int
	// PlainBytes is the part's size, and PaddedBytes that of its slabs if none shrinks.
	PlainBytes, PaddedBytes int64

	blocks  int
	tensors []tensorCut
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
	c := &Cut{blocks: blocks, tensors: make([]tensorCut, len(pageBytes))}
	for i, page := range pageBytes {
		t := tensorCut{firstSlab: c.Count, offset: c.PlainBytes, pageBytes: page, pieceBytes: page, pages: 1, pieces: 1}
		if page > slabBytes {
			t.pieceBytes = Padded(evenShare(page, slabBytes))
			t.pieces = int(divideUp(page, t.pieceBytes))
			c.PaddedBytes += int64(blocks) * Padded(page)
		} else {
			t.pages = int(evenShare(int64(blocks), min(slabBytes/page, CutPages)))
			c.PaddedBytes += int64(blocks/t.pages)*Padded(int64(t.pages)*page) + Padded(int64(blocks%t.pages)*page)
		}
		c.tensors[i] = t
		_, count := c.Covering(i, 0, blocks)
		c.Count += count
		c.PlainBytes += int64(blocks) * page
	}
	return c
}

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
	first, inPage := index/t.pieces*t.pages, int64(index%t.pieces)*t.pieceBytes
	return Slab{
		Number: t.firstSlab + index, Offset: t.offset + int64(first)*t.pageBytes + inPage,
		FirstPage: first, Pages: min(t.pages, c.blocks-first),
		InPage: inPage, PageBytes: min(t.pieceBytes, t.pageBytes-inPage),
	}
}

// All yields the slabs in order.
func (c *Cut) All() iter.Seq[Slab] {
	return func(yield func(Slab) bool) {
		for tensor := range c.tensors {
			_, count := c.Covering(tensor, 0, c.blocks)
			for i := range count {
				if !yield(c.Slab(tensor, i)) {
					return
				}
			}
		}
	}
}

// Codable reports whether the part has a coded form that could be shorter.
func (c *Cut) Codable() bool {
	return c.Count <= MaxSlabs && TableBytes(c.Count)+int64(c.Count)*alignment < c.PlainBytes
}

// Check refuses a table of other slabs than the cut's.
func (c *Cut) Check(t *Table) error {
	if t.Heads != (Heads{}) || len(t.Entries) != c.Count {
		return damaged("%d slabs of %d heads, where these pages make %d", len(t.Entries), t.Heads.Heads, c.Count)
	}
	// This is on the way to a load's first byte, so it does without Slab's divisions.
	number := 0
	for _, tensor := range c.tensors {
		full, spans, spanBytes := int64(tensor.pages)*tensor.pieceBytes, 1, int64(c.blocks)*tensor.pageBytes
		if tensor.pieces > 1 {
			spans, spanBytes = c.blocks, tensor.pageBytes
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
