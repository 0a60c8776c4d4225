package kvcache

import (
	"crypto/sha256"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Key names a chunk together with everything before it. The cache does not
// look inside. The zero Key is no chunk: it is the parent of a first chunk.
type Key [32]byte

// Next returns the key of the chunk that follows k and has the given content,
// such as its tokens. It is the SHA-256 of k and content.
func (k Key) Next(content []byte) Key { return sha256.Sum256(append(k[:], content...)) }

// String returns the key in hexadecimal.
func (k Key) String() string { return proto.Key(k).String() }

// A Tier is where a chunk is.
type Tier uint8

// The tiers, from the fastest to the slowest. Later releases may add more.
const (
	NoTier Tier = iota
	RAM
	Disk
	// Peer is another host's RAM or directory.
	Peer
	// Shared is [Options.SharedDir].
	Shared
	S3
)

// String returns "none", "ram", "disk", "peer", "shared" or "s3".
func (t Tier) String() string { return proto.Tier(t).String() }
