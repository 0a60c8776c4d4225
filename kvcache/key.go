package kvcache

import "github.com/telpher-io/telpher/internal/cache/proto"

// A Key is a [32]byte that names a chunk together with everything before it. The cache
// does not look inside. The zero Key is no chunk: it is the parent of a first chunk.
// It has two methods:
//
//	// Next returns the key of the chunk that follows k and has the given content,
//	// such as its tokens. It is the SHA-256 of k and content.
//	func (k Key) Next(content []byte) Key
//
//	// String returns the key in hexadecimal.
//	func (k Key) String() string
//
// A key has to cover the chunk's tokens, everything before them, and whatever else varies by request, such as an adapter or an image.
type Key = proto.Key
