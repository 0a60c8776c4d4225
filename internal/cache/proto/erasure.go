package proto

import (
	"fmt"
	"slices"
)

// maxUnreached bounds the list in an Erased, so that it fits a message.
const maxUnreached = 32

// A Selection names chunks by whose they are. The zero Selection names all.
type Selection struct {
	// Stems and Model, if either is set, name the identities: these, and those whose label or model has that name.
	Stems []Stem
	Model string
	// Tenant, unless nil, is the only one.
	Tenant *Tenant
}

// ByIdentity reports whether it leaves any identity out.
func (s *Selection) ByIdentity() bool { return len(s.Stems) > 0 || s.Model != "" }

// Covers goes by Stems alone, to which an owner first adds those of the Model.
func (s *Selection) Covers(shelf Shelf) bool {
	return (s.Tenant == nil || *s.Tenant == shelf.Tenant) && (!s.ByIdentity() || slices.Contains(s.Stems, shelf.Namespace.Stem()))
}

// Check refuses a selection that is over a limit.
func (s *Selection) Check() error {
	if len(s.Stems) > MaxRecords || len(s.Model) > MaxFieldsBytes {
		return fmt.Errorf("%w: %d identities and a model's name of %d bytes, where the limits are %d and %d", ErrLimit, len(s.Stems), len(s.Model), MaxRecords, MaxFieldsBytes)
	}
	return nil
}

// A Reach is how far an erasure goes.
type Reach uint8

// The reaches.
const (
	// Everywhere is all tiers of this host, and of each of its peers.
	Everywhere Reach = iota
	// OwnTiers leaves the other hosts' arenas and directories out.
	OwnTiers
	// OneDirectory is the arena, and the directory that is named, if any.
	OneDirectory
)

// An Erasure names chunks for an owner to forget.
type Erasure struct {
	Selection
	// Everything has to be set for a Selection of all, unless Expired is.
	Everything bool
	// Expired takes only those whose time is up, which lookups miss already.
	Expired bool
	Reach   Reach
	// Directory is the token in a directory's note, or 0. An owner that has no such directory refuses.
	Directory uint64
	// Time is that of its tombstones, which the host that was asked tells its peers. No client sets it.
	Time int64
}

// Check refuses an erasure that is malformed or over a limit.
func (e *Erasure) Check() error {
	switch narrowed := e.ByIdentity() || e.Tenant != nil; {
	case e.Everything && (narrowed || e.Expired):
		return Invalidf("an erasure of everything cannot be narrowed too")
	case !e.Everything && !narrowed && !e.Expired:
		return Invalidf("an erasure has to name a tenant, a model or everything")
	case e.Reach > OneDirectory:
		return Invalidf("an erasure with the unknown reach %d", e.Reach)
	}
	return e.Selection.Check()
}

// An Erased reports an erasure.
type Erased struct {
	// Chunks counts each once for every host and every shared tier that had it. Bytes is the space that has been freed, in all tiers.
	Chunks int64 `json:"chunks"`
	Bytes  int64 `json:"bytes"`
	// RAMChunks of them were in this host's RAM.
	RAMChunks int64 `json:"ram_chunks"`
	// Peers is how many have carried it out too.
	Peers int64 `json:"peers"`
	// Format1Chunks remain after an erasure by tenant, since that format names none.
	Format1Chunks int64 `json:"format_1_chunks"`
	// Unreached describes each place that may still have some.
	Unreached []string `json:"unreached"`
}

// Leavef notes a place that was not reached.
func (e *Erased) Leavef(format string, args ...any) {
	if len(e.Unreached) < maxUnreached {
		e.Unreached = append(e.Unreached, abridge(fmt.Sprintf(format, args...), 512))
	} else if len(e.Unreached) == maxUnreached {
		e.Unreached = append(e.Unreached, "and further places")
	}
}

// Add takes in the report of a tier or of another host, with a prefix for its places.
func (e *Erased) Add(prefix string, other Erased) {
	e.Chunks, e.Bytes, e.Peers, e.Format1Chunks = e.Chunks+other.Chunks, e.Bytes+other.Bytes, e.Peers+other.Peers, e.Format1Chunks+other.Format1Chunks
	for _, place := range other.Unreached {
		e.Leavef("%s%s", prefix, place)
	}
}
