// Package proto is what a client and the owner say to each other: the names of chunks, the one interface
// between the two, and its answers. Only keys and extents cross it, whether the owner is in this process
// or behind a socket.
//
// Tiers, kinds of event and counters are defined here only. After changing one, run
// `go generate ./internal/mirrorgen`, which rewrites them in kvcache, C and Python.
package proto

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"strings"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/limit"
)

// Limits on what a name can express and a part can hold.
const (
	MaxRanks      = 64
	MaxGroups     = 256
	MaxPartBytes  = 16 << 30
	MaxLabelBytes = 255
)

// PageBytes is the unit of the arena and of files. Direct I/O needs this alignment.
const PageBytes = arena.PageBytes

// RoundUp returns size in whole pages.
func RoundUp(size int64) int64 { return arena.RoundUp(size) }

// The kvcache package exports and documents these.
var (
	ErrNotFound    = errors.New("chunk not found")
	ErrCorrupt     = errors.New("chunk is damaged")
	ErrDropped     = errors.New("dropped")
	ErrInvalid     = device.ErrInvalid
	ErrLimit       = limit.Err
	ErrUnavailable = errors.New("cache is unavailable")
	ErrClosed      = fmt.Errorf("the cache is %w", device.ErrClosed)
)

// Invalidf describes a caller's mistake.
func Invalidf(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// A Key is the caller's opaque name for a chunk. The zero Key is no chunk.
type Key [32]byte

// Next returns the key of the chunk that follows k and has the given content: the SHA-256 of both.
func (k Key) Next(content []byte) Key { return sha256.Sum256(append(k[:], content...)) }

func (k Key) String() string { return hex.EncodeToString(k[:]) }

// A Namespace is the digest of an identity, or names one share of it. Either way it begins with the identity's Stem.
type Namespace [16]byte

func (n Namespace) String() string { return hex.EncodeToString(n[:]) }

// A Shelf holds one layout group's share of every chunk that one tenant has in a namespace.
type Shelf struct {
	Namespace Namespace
	Group     uint8
	// Ranks is the number of parts that make a chunk of this shelf whole.
	Ranks  uint8
	Tenant Tenant
}

// Valid reports whether the shelf's number of ranks is possible.
func (s Shelf) Valid() bool { return s.Ranks >= 1 && s.Ranks <= MaxRanks }

// AllRanks has one bit set for each rank.
func (s Shelf) AllRanks() uint64 { return ^uint64(0) >> (64 - s.Ranks) }

// A Part names the bytes that one rank keeps for one key of a shelf.
type Part struct {
	Shelf Shelf
	Key   Key
	Rank  uint8
}

// A Form says how a part is stored. Codec 0 is the plain bytes, in format 1's order. Any other
// is a codec.Type: the bytes are a table and slabs, as package slabs lays them out.
type Form struct {
	Codec uint8
	// Tokens is how many the part is of, or 0 if its store did not say.
	Tokens uint32
	Bytes  int64
	// Expiry is the Unix time, in seconds, from which it is a miss, or 0 for none.
	Expiry int64
}

// Holds reports whether a part of plainBytes can have this form. No form is longer than the plain bytes.
func (f Form) Holds(plainBytes int64) bool {
	return f.Bytes >= 1 && (f.Bytes == plainBytes || f.Codec != 0 && f.Bytes < plainBytes)
}

// LabelOf returns as much of a name as fits a label.
func LabelOf(name string) string {
	return strings.ToValidUTF8(name[:min(len(name), MaxLabelBytes)], "")
}
