package codec

import (
	"fmt"
	"io"
)

// sampledRows is about how many rows decide the bases. At most twice as many do.
const sampledRows = 64

// Encode writes the stored form of plain to the start of dst, and returns its
// length. That is len(plain) if the slab is stored raw, and otherwise less.
//
// dst must be as long as plain, and not overlap it. Encode may write to that much of it.
func Encode(dst, plain []byte, shape Shape) (int, error) {
	if len(dst) < len(plain) {
		return 0, fmt.Errorf("codec: %d bytes of room for a slab of %d: %w", len(dst), len(plain), io.ErrShortBuffer)
	}
	if shape.Type.IsFloat() && len(plain) <= maxCodedBytes {
		if size, ok := shrink(dst[:len(plain)], plain, shape); ok {
			return size, nil
		}
	}
	return copy(dst, plain), nil
}

func shrink(coded, plain []byte, shape Shape) (size int, ok bool) {
	channels := chooseChannels(len(plain)/types[shape.Type].bytes, shape.RowElements)
	l := newLayout(shape.Type, len(plain), channels)
	if l.words >= len(plain) {
		return 0, false
	}
	le.PutUint16(coded, uint16(shape.Type))
	le.PutUint16(coded[2:], uint16(channels))
	le.PutUint32(coded[4:], uint32(len(plain)))
	l.chooseBases(coded[headerBytes:l.lows], plain)
	copy(coded[l.tail:l.strands], plain[l.groups*l.groupBytes:])
	clear(coded[l.strands:l.words])

	var room [strandGroups]uint64
	var stream [maxStrandWords*wordBytes + 8]byte
	size = l.words
	for strand := range l.strandCount() {
		first, count := l.strand(strand)
		deltas := room[:count]
		l.splitStrand(coded, deltas, plain, first)
		choice, words := cheaperCode(deltas)
		if size+words*wordBytes >= len(plain) {
			return 0, false
		}
		coded[l.strands+strand] = byte(choice<<strandCodeShift | (words - 1))
		codes[choice].write(stream[:], deltas)
		size += copy(coded[size:], stream[:words*wordBytes])
	}
	return size, true
}

// chooseBases takes each channel's mean exponent, rounded down. It leaves out
// exponents of 0, since a few rows of zeros would drag the mean far from the rest.
func (l *layout) chooseBases(bases, plain []byte) {
	rows := l.groups / l.rowGroups
	step := rows/sampledRows | 1 // odd, so as not to keep time with a longer row
	for column := range l.rowGroups {
		// For the even and the odd channels, 16 bits to each.
		var sums, counts [2]uint64
		for row := 0; row < rows; row += step {
			tops, _ := l.loadGroup(plain, row*l.rowGroups+column)
			exponents := l.exponents(tops)
			for odd := range sums {
				four := exponents >> (8 * odd) & (0xff * each16)
				sums[odd] += four
				counts[odd] += (four + 0xff*each16) >> 8 & each16
			}
		}
		for i := range groupElements {
			sum, count := uint16(sums[i%2]>>(i/2*16)), uint16(counts[i%2]>>(i/2*16))
			bases[column*groupElements+i] = byte(sum / max(count, 1))
		}
	}
}

// splitStrand stores the bits that are kept as they are, and leaves the exponents' deltas.
func (l *layout) splitStrand(coded []byte, deltas []uint64, plain []byte, group int) {
	bases := l.channelsOf(group)
	for i := range deltas {
		tops, lows := l.loadGroup(plain, group)
		if l.wide() {
			le.PutUint64(coded[l.lows+8*group:], lows)
		}
		if l.spareBits != 0 {
			l.putSpares(coded, group, tops)
		}
		deltas[i] = subtractBytes(l.exponents(tops), le.Uint64(coded[bases.next():]))
		group += tileStrands
	}
}

func cheaperCode(deltas []uint64) (choice, words int) {
	var both uint32
	for _, d := range deltas {
		both += costs[byte(d)] + costs[byte(d>>8)] + costs[byte(d>>16)] + costs[byte(d>>24)] +
			costs[byte(d>>32)] + costs[byte(d>>40)] + costs[byte(d>>48)] + costs[byte(d>>56)]
	}
	narrow, broad := int(both&0xffff), int(both>>16)
	if broad < narrow {
		choice = 1
	}
	return choice, (min(narrow, broad) + 31) / 32
}
