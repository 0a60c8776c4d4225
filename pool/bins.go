package pool

import (
	"iter"
	"math/bits"
)

const (
	alignment     = 256 // of every block's offset and size
	maxBlockBytes = 1 << 56

	columnBits = 5
	columns    = 1 << columnBits
	rows       = 45 // enough for maxBlockBytes

	// probes is how many nodes of a request's own bin are tried. Those of the
	// next bin up all fit, but less closely.
	probes = 4
)

func roundUp(size, powerOfTwo int64) int64 { return (size + powerOfTwo - 1) &^ (powerOfTwo - 1) }

// bins is a two-level segregated fit: a row for each power of two, cut into
// equal columns, with bitmaps to find the next list that is not empty.
type bins struct {
	usedRows    uint64
	usedColumns [rows]uint32
	lists       [rows]*[columns]*node
}

func binOf(size int64) (row, column int) {
	units := uint64(size) / alignment
	if units < columns {
		return 0, int(units)
	}
	row = bits.Len64(units) - columnBits
	return row, int(units>>(row-1)) % columns
}

func (b *bins) push(n *node) {
	row, column := binOf(n.size)
	if b.lists[row] == nil {
		b.lists[row] = new([columns]*node)
	}
	head := &b.lists[row][column]
	n.bins, n.previous, n.next = b, nil, *head
	if n.next != nil {
		n.next.previous = n
	}
	*head = n
	b.usedRows |= 1 << row
	b.usedColumns[row] |= 1 << column
}

func (b *bins) remove(n *node) {
	if n.next != nil {
		n.next.previous = n.previous
	}
	if n.previous != nil {
		n.previous.next = n.next
		return
	}
	row, column := binOf(n.size)
	if b.lists[row][column] = n.next; n.next != nil {
		return
	}
	if b.usedColumns[row] &^= 1 << column; b.usedColumns[row] == 0 {
		b.usedRows &^= 1 << row
	}
}

// find returns one of the smallest nodes that hold size bytes, or nil.
func (b *bins) find(size int64) *node {
	row, column := binOf(size)
	if b.usedColumns[row]&(1<<column) != 0 {
		for n, left := b.lists[row][column], probes; n != nil && left > 0; n, left = n.next, left-1 {
			if n.size >= size {
				return n
			}
		}
	}
	larger := b.usedColumns[row] &^ (2<<column - 1)
	if larger == 0 {
		higher := b.usedRows &^ (2<<row - 1)
		if higher == 0 {
			return nil
		}
		row = bits.TrailingZeros64(higher)
		larger = b.usedColumns[row]
	}
	return b.lists[row][bits.TrailingZeros32(larger)]
}

// largestFirst yields the nodes, which must stay as they are meanwhile.
func (b *bins) largestFirst() iter.Seq[*node] {
	return func(yield func(*node) bool) {
		for row := bits.Len64(b.usedRows) - 1; row >= 0; row-- {
			for column := bits.Len32(b.usedColumns[row]) - 1; column >= 0; column-- {
				for n := b.lists[row][column]; n != nil; n = n.next {
					if !yield(n) {
						return
					}
				}
			}
		}
	}
}
