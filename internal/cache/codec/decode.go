package codec

import "fmt"

// Decode fills plain, which has the slab's length before encoding, from its
// stored form. The two must not overlap. After an error plain holds nothing of use.
//
// Decode finds only damage to the structure. The rest is for a checksum to find.
func Decode(plain, stored []byte) error {
	if len(stored) == len(plain) {
		copy(plain, stored)
		return nil
	}
	l, err := readLayout(stored, len(plain))
	if err != nil {
		return err
	}
	copy(plain[l.groups*l.groupBytes:], stored[l.tail:l.strands])

	var deltas strandDeltas
	rest := stored[l.words:]
	for strand := range l.strandCount() {
		entry := stored[l.strands+strand]
		words := int(entry&(maxStrandWords-1)) + 1
		if words*wordBytes > len(rest) {
			return fmt.Errorf("%w: it ends within strand %d", ErrDamaged, strand)
		}
		first, count := l.strand(strand)
		if used := int(codes[entry>>strandCodeShift].read(&deltas, uint(count)*groupElements, rest)+31) / 32; used != words {
			return fmt.Errorf("%w: strand %d has %d words, and its codes take %d", ErrDamaged, strand, words, used)
		}
		l.joinStrand(plain, deltas[:count*groupElements], stored, first)
		rest = rest[words*wordBytes:]
	}
	if len(rest) > 0 {
		return fmt.Errorf("%w: %d bytes follow its last strand", ErrDamaged, len(rest))
	}
	return nil
}

// readLayout returns a layout whose sections all start within coded.
func readLayout(coded []byte, size int) (layout, error) {
	if len(coded) < headerBytes || len(coded) > size || size > maxCodedBytes {
		return layout{}, fmt.Errorf("%w: %d bytes cannot stand for %d", ErrDamaged, len(coded), size)
	}
	t, channels, stated := le.Uint16(coded), int(le.Uint16(coded[2:])), le.Uint32(coded[4:])
	switch {
	case t > 0xff || !Type(t).IsFloat():
		return layout{}, fmt.Errorf("%w: unknown type %d", ErrDamaged, t)
	case !validChannels(channels):
		return layout{}, fmt.Errorf("%w: %d channels", ErrDamaged, channels)
	case stated != uint32(size):
		return layout{}, fmt.Errorf("%w: it stands for %d bytes, not %d", ErrDamaged, stated, size)
	}
	l := newLayout(Type(t), size, channels)
	if l.words > len(coded) {
		return layout{}, fmt.Errorf("%w: it ends at byte %d, before its strands at %d", ErrDamaged, len(coded), l.words)
	}
	return l, nil
}

func (l *layout) joinStrand(plain, deltas, coded []byte, group int) {
	bases := l.channelsOf(group)
	for ; len(deltas) >= groupElements; deltas = deltas[groupElements:] {
		tops := addBytes(le.Uint64(deltas), le.Uint64(coded[bases.next():]))
		if l.spareBits != 0 {
			tops = tops&l.exponentMask()<<(l.spareBits&7) | l.getSpares(coded, group)
		}
		var lows uint64
		if l.wide() {
			lows = le.Uint64(coded[l.lows+8*group:])
		}
		l.storeGroup(plain, group, tops, lows)
		group += tileStrands
	}
}
