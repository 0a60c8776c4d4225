package proto

import "fmt"

// A Tier is where a chunk is, from the fastest to the slowest. Later releases may add more.
type Tier uint8

// The tiers. Their numbers are part of the socket's protocol and the C ABI.
const (
	// NoTier is a miss.
	NoTier Tier = iota
	// RAM is this host's memory.
	RAM
	// Disk is one of this host's directories.
	Disk
	// Peer is another host's memory or directory.
	Peer
	// Shared is the directory that several hosts use.
	Shared
	// S3 is a bucket.
	S3
)

// Tiers is the number of values above.
const Tiers = Tier(len(tierNames))

var tierNames = [...]string{NoTier: "none", RAM: "ram", Disk: "disk", Peer: "peer", Shared: "shared", S3: "s3"}

func (t Tier) String() string {
	if t >= Tiers {
		return fmt.Sprintf("tier %d", uint8(t))
	}
	return tierNames[t]
}
