package codec

import "math/bits"

const (
	peekBits   = 8 // the longest code word, which is also the escape's
	escapeBits = peekBits + 8
	escape     = 1<<peekBits - 1
	// A strand's byte in the table holds its code above its number of words less one.
	strandCodeShift = 7
	maxStrandWords  = strandGroups * groupElements * escapeBits / 32

	runBits      = 11 // for a table that stays in a CPU's first cache
	maxRunDeltas = runBits / 2
)

// A symbol is an exponent less its base, and the length of its code word.
type symbol struct {
	delta int8
	bits  uint8
}

// The words go to the symbols in this order, counting up. The one word left
// over, all ones, is the escape. codes.cuh mirrors this file.
var (
	// Below the peak of a bell curve, each exponent is half as likely as the one above.
	narrowSymbols = []symbol{{1, 2}, {0, 2}, {2, 2}, {-1, 3}, {-2, 4}, {3, 5}, {-3, 6}, {-4, 7}, {-5, 8}}
	// For elements of several scales that share a base.
	broadSymbols = []symbol{
		{1, 2}, {0, 2}, {2, 3}, {-1, 3}, {3, 4}, {-2, 4}, {4, 5}, {-3, 5},
		{5, 6}, {-4, 6}, {-5, 7}, {-6, 7}, {6, 8}, {-7, 8}, {-8, 8},
	}
)

// A code is a prefix code as tables. Bits are read from the least significant up.
type code struct {
	byDelta [256]uint32           // the word, and from bit 16 its length
	byPeek  [1 << peekBits]uint16 // the length, and from bit 8 the delta
	// All the whole words before any escape: their length, from bit 8 their number, and from bit 16 their deltas.
	runs [1 << runBits]uint64
}

var (
	codes = [2]code{newCode(narrowSymbols), newCode(broadSymbols)}
	costs = newCosts()
)

func newCode(symbols []symbol) (c code) {
	for delta := range c.byDelta {
		c.byDelta[delta] = escapeBits<<16 | uint32(delta)<<peekBits | escape
	}
	c.byPeek[escape] = escapeBits
	var next uint8
	for _, s := range symbols {
		word := bits.Reverse8(next)
		next += 1 << (peekBits - s.bits)
		c.byDelta[uint8(s.delta)] = uint32(s.bits)<<16 | uint32(word)
		for peek := int(word); peek < len(c.byPeek); peek += 1 << s.bits {
			c.byPeek[peek] = uint16(uint8(s.delta))<<8 | uint16(s.bits)
		}
	}
	for peek := range c.runs {
		c.runs[peek] = c.run(uint64(peek))
	}
	return c
}

func (c *code) run(peek uint64) uint64 {
	var length, count, deltas uint64
	for {
		found := uint64(c.byPeek[byte(peek>>length)])
		if length+found&0xff > runBits {
			return deltas<<16 | count<<8 | length
		}
		deltas |= found >> 8 << (8 * count)
		length, count = length+found&0xff, count+1
	}
}

// newCosts puts a delta's length in both codes side by side, so that one sum prices a strand in both.
func newCosts() (costs [256]uint32) {
	for delta := range costs {
		costs[delta] = codes[0].byDelta[delta]>>16 | codes[1].byDelta[delta]&^0xffff
	}
	return costs
}
