package proto

import "fmt"

// A Miss is why a lookup did not find a chunk. Later releases may add more.
type Miss uint8

// The reasons. Their numbers are part of the socket's protocol and the C ABI.
const (
	// NoMiss says that every key was found.
	NoMiss Miss = iota
	// NeverStored says that this host knows nothing of the chunk. It may have left long ago, or before a restart.
	NeverStored
	// WasEvicted says that it had to make room.
	WasEvicted
	// WasExpired says that its time to live has passed.
	WasExpired
	// WasForgotten says that it was erased, or is being erased.
	WasForgotten
	// WasDropped says that its store got no room.
	WasDropped
	// WasDamaged says that it could not be read or decoded.
	WasDamaged
	// Incomplete says that some rank or group has not stored its share, or is storing it now.
	Incomplete
	// OtherIdentity says that the key is here for the same model with other weights or settings.
	OtherIdentity
	// TierDown says that a tier which had it, or may have it, does not work.
	TierDown
	// ServerDown says that the server is down, or did not answer in time.
	ServerDown
)

// Misses is the number of values above.
const Misses = Miss(len(missNames))

var missNames = [...]string{
	NoMiss: "none", NeverStored: "never_stored", WasEvicted: "evicted", WasExpired: "expired", WasForgotten: "forgotten", WasDropped: "dropped",
	WasDamaged: "damaged", Incomplete: "incomplete", OtherIdentity: "other_identity", TierDown: "tier_down", ServerDown: "server_down",
}

func (m Miss) String() string {
	if m >= Misses {
		return fmt.Sprintf("miss %d", uint8(m))
	}
	return missNames[m]
}
