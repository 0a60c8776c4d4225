package owner

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// habits are how the owner treats a kind of backend differently, beyond what its interfaces tell.
type habits struct {
	// noun is what a report calls it.
	noun string
	// rarity multiplies the time between two listings of its records, and of its tombstones.
	rarity time.Duration
	// sweep is the time between two clearings of what has expired.
	sweep time.Duration
	// ofHosts says that it is other owners, which select and erase for themselves.
	ofHosts bool
	// billed says that each request is paid for.
	billed bool
	// lapses says that others remove what is old from it, as a lifecycle rule does.
	lapses bool
	// punctual says that a Find ends with its context. A call into a stalled mount never does.
	punctual bool
}

// habitsOf has no entry for the owner's own directories, which its index knows.
var habitsOf = map[proto.Tier]habits{
	proto.Peer:   {rarity: 1, sweep: time.Hour, ofHosts: true},
	proto.Shared: {noun: "directory", rarity: 1, sweep: time.Hour},
	proto.S3:     {noun: "bucket", rarity: 6, sweep: 24 * time.Hour, billed: true, lapses: true, punctual: true},
}
