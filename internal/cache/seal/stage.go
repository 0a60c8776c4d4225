package seal

import (
	"math/bits"
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// stages has a pool for each power of two that their lengths round up to.
var stages [64]sync.Pool

// WithStage lends work a buffer that is fit for direct I/O, and has room for a header, a piece of its file and a tag.
func WithStage(header *format.Header, work func(stage []byte) error) error {
	size := header.DataOffset() + header.PieceBytes + proto.PageBytes
	pool := &stages[bits.Len64(uint64(size))]
	stage, _ := pool.Get().(*[]byte)
	if stage == nil {
		size = 1 << bits.Len64(uint64(size))
		b := make([]byte, size+proto.PageBytes)
		stage = new(b[-uintptr(unsafe.Pointer(&b[0]))%proto.PageBytes:][:size])
	}
	defer pool.Put(stage)
	return work(*stage)
}
