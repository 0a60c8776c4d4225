// Package rowtest is the plain reference for described groups: what each row holds, and where a worker keeps it.
package rowtest

import (
	"math/rand/v2"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

// A Chunk has the rows of all a model's layers and heads.
type Chunk struct {
	Heads, Rows, RowBytes int
	// Bytes are in the order of layer, head and row.
	Bytes []byte
}

// NewChunk returns one that depends only on its arguments. It is random bytes unless the elements are floats.
func NewChunk(layers, heads, rows, rowBytes int, elements codec.Type, seed uint64) *Chunk {
	c := &Chunk{heads, rows, rowBytes, make([]byte, layers*heads*rows*rowBytes)}
	codec.Generate(c.Bytes, elements.ShapeOfRows(rowBytes), seed)
	return c
}

// Head returns all the rows of one.
func (c *Chunk) Head(layer, head int) []byte {
	return c.Bytes[(layer*c.Heads+head)*c.Rows*c.RowBytes:][:c.Rows*c.RowBytes]
}

// The dimensions of a worker's memory.
const (
	Layer = iota
	Block
	Head
	Row
)

// An Order lists the dimensions from the outermost on.
type Order [4]int

// The orders that engines use.
var (
	HeadMajor  = Order{Layer, Block, Head, Row}
	TokenMajor = Order{Layer, Block, Row, Head}
	CrossLayer = Order{Block, Head, Layer, Row}
)

// AnyOrder returns one of those, or any other.
func AnyOrder(random *rand.Rand) Order {
	return []Order{HeadMajor, TokenMajor, CrossLayer, Order(random.Perm(4))}[random.IntN(4)]
}

// Memory says where a worker keeps its rows, within Bytes.
type Memory struct {
	FirstLayer, FirstHead int
	// Counts and Strides go by dimension.
	Counts   [4]int
	Strides  [4]int64
	RowBytes int
	Bytes    int64
}

// Arrange sets the strides and the size. It calls gap for what to leave after the elements of each dimension.
func (m *Memory) Arrange(order Order, gap func() int64) {
	m.Bytes = int64(m.RowBytes)
	for i := range order {
		dimension := order[len(order)-1-i]
		m.Strides[dimension] = m.Bytes + gap()
		m.Bytes = m.Strides[dimension] * int64(m.Counts[dimension])
	}
}

// Tensor returns the range that has one of the worker's layers.
func (m *Memory) Tensor(index int) (offset, size int64) {
	size = int64(m.RowBytes)
	for _, dimension := range []int{Block, Head, Row} {
		size += int64(m.Counts[dimension]-1) * m.Strides[dimension]
	}
	return int64(index) * m.Strides[Layer], size
}

// Put writes the worker's share of a chunk into an image of its memory: the blocks from first on, and no row from rows on.
func (m *Memory) Put(image []byte, c *Chunk, first int, blocks []int, rows int) {
	for layer := range m.Counts[Layer] {
		for head := range m.Counts[Head] {
			from, blockRows := c.Head(m.FirstLayer+layer, m.FirstHead+head), m.Counts[Row]
			for row := first * blockRows; row < min(rows, (first+len(blocks))*blockRows); row++ {
				at := int64(layer)*m.Strides[Layer] + int64(head)*m.Strides[Head] +
					int64(blocks[row/blockRows-first])*m.Strides[Block] + int64(row%blockRows)*m.Strides[Row]
				copy(image[at:], from[row*m.RowBytes:][:m.RowBytes])
			}
		}
	}
}
