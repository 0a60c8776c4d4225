package drive

import (
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// headerPages spares the garbage collector, whose cycles stall I/O threads that have every core busy.
var headerPages = sync.Pool{New: func() any { return (*[proto.PageBytes]byte)(aligned(proto.PageBytes)) }}

// A stage stays in its core's cache. The kernel copies into that so much faster than into the
// arena that a second pass pays, where the pass can checksum and bypass the caches at once.
const stageBytes = 256 << 10

var (
	stagedReads = crc32c.Wide()
	stages      = sync.Pool{New: func() any { return (*[stageBytes]byte)(aligned(stageBytes)) }}
)

// headerBuffer returns memory for a header that is fit for direct I/O. Hand it to recycle afterwards.
func headerBuffer(size int64) []byte {
	if size == proto.PageBytes {
		return headerPages.Get().(*[proto.PageBytes]byte)[:]
	}
	return aligned(size)
}

func recycle(b []byte) {
	if len(b) == proto.PageBytes {
		headerPages.Put((*[proto.PageBytes]byte)(b))
	}
}

func aligned(size int64) []byte {
	b := make([]byte, size+proto.PageBytes)
	skip := int64(-uintptr(unsafe.Pointer(&b[0])) % proto.PageBytes)
	return b[skip : skip+size]
}
