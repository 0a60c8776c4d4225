package proto

import "time"

// Limits on pins and prefetches.
const (
	// MaxPins bounds the chunks that an owner has pinned, each once for a shelf. One tenant gets a quarter.
	MaxPins = 1 << 16
	// MaxPrefetchParts bounds those that one prefetch looks at.
	MaxPrefetchParts = 1 << 18
)

// A Priority is what an engine knows about the future of some chunks. Later releases may add more.
type Priority uint8

// The priorities. Their numbers are part of the socket's protocol and the C ABI.
const (
	// NoPriority changes nothing.
	NoPriority Priority = iota
	// Low chunks leave RAM first, unless they are used again. It suits a session that has ended.
	Low
	// Normal takes an earlier High or Waiting back.
	Normal
	// High chunks leave RAM only after all others. It suits a session that will return.
	High
	// Waiting chunks leave even after those. It suits a request in the engine's queue.
	Waiting
)

// A Target names the chunks of a pin or a prefetch.
type Target struct {
	// Query is a prefix, if it has shelves. Otherwise only its keys count, and if there are any, they narrow the Selection.
	Query     Query
	Selection Selection
}

// Prefix reports whether its query names the chunks.
func (t *Target) Prefix() bool { return len(t.Query.Shelves) > 0 }

// Check refuses a target that is malformed or over a limit.
func (t *Target) Check() error {
	if t.Prefix() {
		return t.Query.Check()
	} else if len(t.Query.Keys) > MaxLookupKeys {
		return Invalidf("%d keys, where %d is the most", len(t.Query.Keys), MaxLookupKeys)
	}
	return t.Selection.Check()
}

// A Pinning keeps chunks for a time, or with 0 ends their pins.
type Pinning struct {
	Target
	For time.Duration
}

// Check refuses a pinning that is malformed or over a limit.
func (p *Pinning) Check() error {
	if p.For < 0 || p.For > MaxTTL {
		return Invalidf("a pin for %v: want ten years at most", p.For)
	}
	return p.Target.Check()
}

// A Tally counts the chunks that a pin or a prefetch has dealt with, each once for a shelf.
type Tally struct {
	Chunks int64 `json:"chunks"`
	Bytes  int64 `json:"bytes"`
	// Absent are those that a pin waits for, since this host does not have them yet, or that a prefetch could not get.
	Absent int64 `json:"absent"`
	// Full says that a prefetch has stopped at the size of RAM, or at a quota.
	Full bool `json:"full"`
}
