package proto

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
)

// Limits on one call and on one session.
const (
	// MaxLookupKeys bounds the keys of one lookup, times the shelves of all its alternatives.
	MaxLookupKeys = 1 << 18
	// MaxAlternatives bounds those of one lookup, the first included.
	MaxAlternatives = 32
	// MaxHeldChunks bounds what all of a session's holds keep.
	MaxHeldChunks = 1 << 22
	// MaxLeases bounds a session's leases, granted or waiting.
	MaxLeases = 1 << 20
	// MaxBatch bounds the requests of one Begin, and the endings of one End.
	MaxBatch = 1 << 10
	// MaxHold bounds how long a hold lasts.
	MaxHold = time.Hour
)

// A Session is one client's connection to an owner. It is safe for concurrent use.
//
// The client numbers its own holds and leases, never using a number twice, so
// that it can give one up before it has heard the owner's answer.
type Session interface {
	// Arena is the memory that extents refer to.
	Arena() *arena.Arena
	Caps() Caps

	Lookup(ctx context.Context, q Query) (Answer, error)
	Release(hold uint64)

	// Announce makes a record known, and keeps it open until the session ends or has opened MaxOpenRecords later ones. It waits
	// half a second at most to hear the identity's other records from the tiers. It fails with ErrLimit if too many are open.
	Announce(ctx context.Context, r Record) error
	// Records returns those known of an identity. They are not to be changed.
	Records(ctx context.Context, of Stem) (Records, error)
	// Identities lists them in the order of their stems. directory is as in an Erasure.
	Identities(ctx context.Context, directory uint64) ([]Identity, error)

	// Begin asks for leases and does not wait. Unless it fails or Done closes, it
	// calls deliver once for each request that has not been ended; deliver must not block.
	Begin(b Batch, deliver func(Grant)) error
	// End returns leases, or withdraws requests. The client must not touch their
	// extents any more. Once End has returned nil, every client finds what was stored.
	// They are returned even if ctx has ended, which only shortens the wait for the owner's answer.
	// A store whose Form is impossible is forgotten, and reported as ErrInvalid once all have been returned.
	End(ctx context.Context, endings []Ending) error

	// Flush waits until what is in the arena now is in its files, and reports
	// the parts of this session that were not written since its last Flush.
	Flush(ctx context.Context) error
	Stats(ctx context.Context) (Stats, error)
	Status(ctx context.Context) (Status, error)
	// Forget erases chunks. A place that it could not reach is in the report, and is no error.
	Forget(ctx context.Context, what Erasure) (Erased, error)
	// Pin returns once the directories have the pins. It fails with ErrLimit, and pins nothing, if the chunks do not fit.
	Pin(ctx context.Context, p Pinning) (Tally, error)
	// Prefetch brings chunks into the arena, as far as they fit.
	Prefetch(ctx context.Context, t Target) (Tally, error)
	// Subscribe has every later event passed to notify, which must not block.
	Subscribe(ctx context.Context, notify func(Event)) error

	// Done closes when the owner is out of reach for good.
	Done() <-chan struct{}
	// Close tells the owner that nothing in this process can touch the arena any more.
	Close()
}

// Caps are the sizes of the tiers. DiskBytes is 0 without a directory.
type Caps struct {
	RAMBytes, DiskBytes int64
	// WritesBehind says that a store goes on from the arena, to a directory or a backend.
	WritesBehind bool
}

// A Query looks keys up. A key is found if every shelf of one alternative has all its ranks.
type Query struct {
	// Shelves is alternative 0, and Others has those from 1 on.
	Shelves []Shelf
	Others  [][]Shelf
	Keys    []Key
	Label   string
	// Each looks at every key, where the default stops at the first miss.
	Each bool
	// Peek keeps the lookup from counting as a use.
	Peek bool
	// Local leaves the backends out.
	Local bool
	// Hold, unless 0, numbers a hold on what is found, which expires after HoldFor.
	Hold    uint64
	HoldFor time.Duration
	// UntilLoaded also ends the hold on each shelf's chunk once other clients or peers have loaded all its ranks.
	UntilLoaded bool
	// Priority is given to what is found in the arena. High and Waiting last for PriorityFor.
	Priority    Priority
	PriorityFor time.Duration
}

// Alternative returns the shelves of one, from 0 to len(Others).
func (q *Query) Alternative(number int) []Shelf {
	if number == 0 {
		return q.Shelves
	}
	return q.Others[number-1]
}

// Check refuses a query that is malformed or over a limit.
func (q *Query) Check() error {
	total := 0
	for number := range 1 + len(q.Others) {
		shelves := q.Alternative(number)
		if total += len(shelves); len(shelves) == 0 || len(shelves) > MaxGroups {
			return Invalidf("a lookup in %d groups", len(shelves))
		} else if slices.ContainsFunc(shelves, func(s Shelf) bool { return !s.Valid() }) {
			return Invalidf("a lookup for an impossible number of ranks")
		} else if slices.ContainsFunc(shelves, func(s Shelf) bool { return s.Tenant != q.Shelves[0].Tenant }) {
			return Invalidf("a lookup for several tenants")
		}
	}
	switch {
	case q.HoldFor < 0 || q.HoldFor > MaxHold:
		return Invalidf("a hold for %v: the limit is %v", q.HoldFor, MaxHold)
	case q.UntilLoaded && q.HoldFor == 0:
		return Invalidf("a hold until the chunks are loaded needs a time too, after which it ends anyway")
	case q.Priority > Waiting:
		return Invalidf("the unknown priority %d", q.Priority)
	case q.Priority >= High && (q.PriorityFor <= 0 || q.PriorityFor > MaxHold):
		return Invalidf("a priority for %v: want a time, of %v at most", q.PriorityFor, MaxHold)
	case len(q.Others) >= MaxAlternatives:
		return fmt.Errorf("%w: a lookup with %d alternatives, of at most %d", ErrLimit, 1+len(q.Others), MaxAlternatives)
	case len(q.Keys)*total > MaxLookupKeys:
		return fmt.Errorf("%w: a lookup of %d keys in %d groups, where keys times groups may be %d", ErrLimit, len(q.Keys), total, MaxLookupKeys)
	}
	return nil
}

// An Answer has the slowest tier of each key. Without Query.Each it ends before the first miss.
type Answer struct {
	Tiers []Tier
	// Choices has the alternative that has each key, and is nil for a query without Others. That is
	// the first which this host has, or else the first of those in the fastest tier.
	Choices []uint8
	// RecordsVersion changes whenever the known records do, of whatever identity.
	RecordsVersion uint64
	// Rates has each tier's, in plain bytes a second, and 0 where there is no recent measurement.
	Rates [Tiers]float64
	// Miss is why the first key that was not found is not there.
	Miss Miss
}

// A Batch asks for leases on parts of one namespace, all to store or all to load.
type Batch struct {
	Store bool
	// Wait makes stores wait for the directory and for room, instead of being dropped.
	Wait bool
	// Node is the NUMA node that the client prefers.
	Node int
	// Job and Label only go into logs and headers.
	Job   uint64
	Label string
	// Submitted is when its job began, in Unix nanoseconds by the wall clock as it is now, or 0 for now. An erasure refuses the stores of all jobs that began before it ended.
	Submitted int64
	// TTL, unless 0, is how long what it stores may live.
	TTL time.Duration
	// Saves is the engine's time that each of its loads saves, for the figures.
	Saves    time.Duration
	Requests []Request
}

// A Request asks for one lease.
type Request struct {
	Lease  uint64
	Part   Part
	Parent Key
	// Bytes is the part's plain size, and the most that it can take.
	Bytes int64
	// Tokens is what a store states in its part's header, or 0. A load's Grant has it in its Form.
	Tokens uint32
}

// A Grant answers a Request. With Extents it is a lease, which the client has to end:
// on a store they are the client's to fill, and on a load they hold the part.
// A store with neither Extents nor Err found the part there already.
type Grant struct {
	Lease   uint64
	Err     error
	Tier    Tier
	Extents []arena.Extent
	// Form says what the extents hold for a load. A store has the zero Form, and room for its plain bytes.
	Form Form
	Read Timing
}

// Timing is the time that one read or write spent in each stage, summed over its threads.
type Timing struct{ IO, Checksum time.Duration }

// An Ending ends a lease. Moved says that all its bytes arrived.
type Ending struct {
	Lease uint64
	Moved bool
	// Form says what a store has written at the start of its extents, and the owner frees the rest. The zero Form is the plain bytes.
	// The tokens are the Request's and the expiry is the Batch's, whatever it says.
	Form Form
	// Damaged says that a load could not decode its part, which the owner then drops, with its files.
	Damaged bool
	// SliceBytes is how many of the plain bytes a load has taken, if that is not all. It is for the figures, and for holds that end with loads.
	SliceBytes int64
}
