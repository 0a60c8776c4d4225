package tier

import (
	"context"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Browser is a Tier that can say what it has, for a prefetch.
type Browser interface {
	// Walk shows visit, one batch at a time, at least the parts that a selection covers. It calls progress as Memory has it.
	Walk(ctx context.Context, of proto.Selection, progress func(), visit func([]Stored) error) error
	// Describe returns a part's header, with errors as Read has them, but whether or not it has expired.
	// Only a Walker's has more than the label and the plain size.
	Describe(ctx context.Context, part proto.Part) (*format.Header, error)
}

// A Walker is a Browser whose parts an owner can erase.
type Walker interface {
	Browser
	// Erase removes a part, which need not be there.
	Erase(ctx context.Context, part Stored) error
	// Settle makes the removals so far outlast a power cut.
	Settle(progress func()) error
}

// An Informant is a Tier that knows of erasures.
type Informant interface {
	// Tombstones returns all, in any order.
	Tombstones(ctx context.Context) ([]proto.Tombstone, error)
}

// A Graveyard is an Informant that keeps the owner's tombstones too.
type Graveyard interface {
	Informant
	// Bury adds some so that they outlast a power cut, and then tries to remove others. It calls progress as Memory has it.
	Bury(ctx context.Context, added, removed []proto.Tombstone, progress func()) error
}

// A Spreader is a Tier of other owners, which erase for themselves.
type Spreader interface {
	// Spread has each carry an erasure out as Host.Erase does, and returns once all have at the same time, or have failed.
	Spread(ctx context.Context, what proto.Erasure, progress func()) Erased
}

// An Erased is the report of other hosts.
type Erased struct {
	proto.Erased
	// Sharers has their numbers in each Sharer that they have.
	Sharers []uint32
}

// A Member is a Tier through which other hosts know of this one, so that their erasures cannot pass it over.
type Member interface {
	// Stay has Close leave this host listed, until withdraw is called. It must not block.
	Stay() (withdraw func())
}

// A Sharer is a Tier whose owners each have a number.
type Sharer interface {
	// Number returns this owner's, or 0. It must not block.
	Number() uint32
	// Others returns those of the others that have not closed, as they are now.
	Others(ctx context.Context, progress func()) ([]uint32, error)
}

// A Host is an owner as other hosts see it.
type Host interface {
	// Erase carries an erasure out in the owner's own tiers, and reports it. The chunks stay barred, and it does
	// not return, until ctx ends: they could otherwise come back from a host that has yet to erase them.
	Erase(ctx context.Context, what proto.Erasure, report func(Erased))
	// Browse returns up to so many of the parts in the arena and the directories that a selection covers,
	// from a place on, and the place of the next, which is 0 at either end. Those in the arena count as the newer.
	Browse(of proto.Selection, from uint32, most int) (parts []Stored, next uint32)
	// Tombstones returns those that are for peers, the newest first.
	Tombstones() []proto.Tombstone
	// Describe is a Browser's.
	Describe(ctx context.Context, part proto.Part) (*format.Header, error)
}
