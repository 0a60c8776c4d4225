package kvcache

import (
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// Errors wrap one of these, a context's error, or the system's, and name the key, path or value concerned.
var (
	// ErrInvalid is a caller's mistake. No byte has moved. It is device.ErrInvalid.
	ErrInvalid = proto.ErrInvalid
	// ErrNotFound says that a chunk to be loaded is not in the cache, or that its file has gone,
	// or that the tier beyond this host which had it has failed.
	ErrNotFound = proto.ErrNotFound
	// ErrCorrupt says that a chunk's stored bytes are damaged. The next lookup misses.
	ErrCorrupt = proto.ErrCorrupt
	// ErrDropped says that the cache had no room or no time for a chunk.
	// A store gets it also if no directory lies behind the arena and the policy prefers what it has.
	// A load from another tier gets it if held chunks or stalled clients fill the arena.
	ErrDropped = proto.ErrDropped
	// ErrLimit says that a call is over one of the stated limits. It is transfer.ErrLimit.
	ErrLimit = proto.ErrLimit
	// ErrUnavailable says that the server or a directory is down. The cache tries it again by itself.
	ErrUnavailable = proto.ErrUnavailable
	// ErrClosed says that the cache, worker or subscription has been closed. It is device.ErrClosed.
	ErrClosed = device.ErrClosed
)
