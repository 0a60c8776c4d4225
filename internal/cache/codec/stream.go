package codec

// How the CPU writes and reads a strand's code words.

// write ends with at least a word of zeros, for which stream has 8 bytes to spare.
func (c *code) write(stream []byte, deltas []uint64) {
	var held uint64
	var heldBits, at uint32
	for _, d := range deltas {
		for range groupElements / 2 {
			a, b := c.byDelta[byte(d)], c.byDelta[byte(d>>8)]
			d >>= 16
			held |= uint64(a&0xffff|b&0xffff<<(a>>16&31)) << (heldBits & 7)
			heldBits += a>>16 + b>>16
			le.PutUint64(stream[at:at+8], held)
			at += heldBits / 8
			held >>= heldBits & 56
			heldBits &= 7
		}
	}
	le.PutUint64(stream[at:], held)
}

// strandDeltas has room for what read writes past a strand's last delta.
type strandDeltas [strandGroups*groupElements + 8]byte

// windowBits is the least that window returns.
const windowBits = 57

// window returns the stream from a bit on. Past its end it has zeros.
func window(stream []byte, bit uint) uint64 {
	at := min(bit/8, uint(len(stream)))
	if rest := stream[at:]; len(rest) >= 8 {
		return le.Uint64(rest) >> (bit % 8)
	}
	var last [8]byte
	copy(last[:], stream[at:])
	return le.Uint64(last[:]) >> (bit % 8)
}

// read decodes count deltas, and returns how many bits that took.
func (c *code) read(deltas *strandDeltas, count uint, stream []byte) (bit uint) {
	const runsInWindow = windowBits / runBits
	for at := uint(0); at < count; {
		w := window(stream, bit)
		if at+maxRunDeltas > count || byte(w) == escape {
			found := c.byPeek[byte(w)]
			if byte(w) == escape {
				found |= uint16(w) & 0xff00
			}
			deltas[at] = byte(found >> 8)
			at, bit = at+1, bit+uint(byte(found))
			continue
		}
		// The run at an escape is empty, so this stays there until the loop ends.
		for i := 0; i < runsInWindow && at+maxRunDeltas <= count; i++ {
			run := c.runs[w%(1<<runBits)]
			le.PutUint64(deltas[at:at+8], run>>16)
			w >>= run & 63
			at, bit = at+uint(byte(run>>8)), bit+uint(byte(run))
		}
	}
	return bit
}
