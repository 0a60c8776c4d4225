package policy

// A profile is what a chunk's past says about it, besides its age: why it came,
// or how often it has been reused since. It is remembered past eviction.
type profile uint8

const (
	// opening is a chunk used once, at the root or after a widely shared prefix.
	opening profile = iota
	// continuing is a chunk used once, after a prefix reused a few times: a conversation's next turn.
	continuing
	// reusedOnce is followed by one profile for each further reuse.
	reusedOnce
	// shared is a chunk that has been reused sixteen times or more.
	shared = reusedOnce + 15
	// apart is added to any of them for a Chunk that is Apart.
	apart profile = 1 << 7
)

// classOf groups the profiles whose futures are learned together, by doubling numbers of reuses.
var classOf = [shared + 1]uint8{0, 1, 2, 3, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 6, 6, 6, 7}

// The chunks that are apart have a bank of classes of their own.
const (
	bankClasses = 8
	classes     = 2 * bankClasses
)

func (p profile) class() uint8 { return classOf[p&^apart] + uint8(p/apart)*bankClasses }

// reused is the profile after one more use.
func (p profile) reused() profile { return min(max(p&^apart+1, reusedOnce), shared) | p&apart }

// child is the profile of a new chunk that follows one of profile p.
func (p profile) child() profile {
	if p &^= apart; p == opening || p == shared {
		return opening
	}
	return continuing
}
