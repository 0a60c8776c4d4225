package codec

const (
	headerBytes   = 8
	wordBytes     = 4
	groupElements = 8  // what a GPU's thread loads at once
	tileStrands   = 32 // one for each thread of a warp
	strandGroups  = 32
	tileGroups    = tileStrands * strandGroups

	maxCodedBytes = 1 << 30 // of a slab before encoding, so that the kernels' offsets fit 32 bits
	maxChannels   = 1024
	// A base costs a byte, which fewer rows than these do not earn back.
	minKnownRows   = 16
	minGuessedRows = 64
)

// A layout says where the sections of a coded slab start. Only the last one's
// length depends on the data. layout.cuh mirrors this file.
type layout struct {
	Type
	groupBytes int
	spareBits  uint // of an element's top byte, which are not its exponent
	groups     int
	rowGroups  int

	lows, spares, tail, strands, words int
}

func newLayout(t Type, size, channels int) layout {
	l := layout{Type: t, groupBytes: types[t].bytes * groupElements, spareBits: 8 - types[t].exponentBits}
	l.groups, l.rowGroups = size/l.groupBytes, channels/groupElements
	l.lows = headerBytes + channels
	l.spares = l.lows + l.groups*(l.groupBytes-groupElements)
	l.tail = l.spares + l.groups*int(l.spareBits)
	l.strands = l.tail + size%l.groupBytes
	l.words = (l.strands + l.strandCount() + wordBytes - 1) &^ (wordBytes - 1)
	return l
}

func (l *layout) wide() bool { return l.groupBytes > groupElements }

func (l *layout) strandCount() int {
	return l.groups/tileGroups*tileStrands + min(l.groups%tileGroups, tileStrands)
}

// strand returns the first group of a strand, which has every tileStrands-th one from there, and their number.
func (l *layout) strand(index int) (first, count int) {
	first = index/tileStrands*tileGroups + index%tileStrands
	return first, min((l.groups-first+tileStrands-1)/tileStrands, strandGroups)
}

// A channelCursor follows a strand through the bases without dividing.
type channelCursor struct{ at, step, end int }

func (l *layout) channelsOf(group int) channelCursor {
	return channelCursor{group % l.rowGroups * groupElements, tileStrands % l.rowGroups * groupElements, l.rowGroups * groupElements}
}

// next returns the offset of a group's bases in the slab.
func (c *channelCursor) next() int {
	at := c.at
	if c.at += c.step; c.at >= c.end {
		c.at -= c.end
	}
	return headerBytes + at
}

func validChannels(channels int) bool {
	return channels > 0 && channels <= maxChannels && channels%groupElements == 0
}

// chooseChannels returns the period with which bases repeat. Lacking the row's
// length it takes a power of two, since the sizes of heads mostly divide one.
func chooseChannels(elements, rowElements int) int {
	if validChannels(rowElements) && elements >= minKnownRows*rowElements {
		return rowElements
	}
	channels := maxChannels
	for channels > groupElements && elements < minGuessedRows*channels {
		channels /= 2
	}
	return channels
}
