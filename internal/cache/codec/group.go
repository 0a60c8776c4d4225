package codec

import "encoding/binary"

// A group's eight elements are worked on together, one to each byte of a
// uint64. group.cuh mirrors this file.

const (
	eachByte = 0x0101010101010101
	each16   = 0x0001000100010001
	each32   = 0x0000000100000001
	topBits  = 0x80 * eachByte
)

var le = binary.LittleEndian

func addBytes(a, b uint64) uint64      { return (a&^topBits + b&^topBits) ^ (a^b)&topBits }
func subtractBytes(a, b uint64) uint64 { return (a | topBits - b&^topBits) ^ (a^^b)&topBits }

// shiftUp and shiftDown move each byte of a by one bit, and fill in from b.
func shiftUp(a, b uint64) uint64   { return a<<1&^eachByte | b>>7&eachByte }
func shiftDown(a, b uint64) uint64 { return a>>1&^topBits | b<<7&topBits }

func swapBits(x, mask uint64, distance uint) uint64 {
	differ := (x ^ x>>distance) & mask
	return x ^ differ ^ differ<<distance
}

// unzip moves the even bytes to the low half, and zip moves them back.
func unzip(x uint64) uint64 { return swapBits(swapBits(x, 0xff00*each32, 8), 0xffff0000, 16) }
func zip(x uint64) uint64   { return swapBits(swapBits(x, 0xffff0000, 16), 0xff00*each32, 8) }

// loadGroup rotates each element left by a bit, which puts its exponent first, and
// returns the top and low bytes. They are the same for elements of one byte.
func (l *layout) loadGroup(plain []byte, group int) (tops, lows uint64) {
	if !l.wide() {
		x := le.Uint64(plain[group*8:])
		return shiftUp(x, x), shiftUp(x, x)
	}
	from := plain[group*16:][:16]
	a, b := unzip(le.Uint64(from)), unzip(le.Uint64(from[8:]))
	high, low := a>>32|b&^0xffffffff, a&0xffffffff|b<<32
	return shiftUp(high, low), shiftUp(low, high)
}

func (l *layout) storeGroup(plain []byte, group int, tops, lows uint64) {
	if !l.wide() {
		le.PutUint64(plain[group*8:], shiftDown(tops, tops))
		return
	}
	to := plain[group*16:][:16]
	high, low := shiftDown(tops, lows), shiftDown(lows, tops)
	le.PutUint64(to, zip(low&0xffffffff|high<<32))
	le.PutUint64(to[8:], zip(low>>32|high&^0xffffffff))
}

func (l *layout) exponentMask() uint64 { return 0xff >> (l.spareBits & 7) * eachByte }

func (l *layout) exponents(tops uint64) uint64 { return tops >> (l.spareBits & 7) & l.exponentMask() }

// putSpares stores the low 3 or 4 bits of each of tops, in as many bytes.
func (l *layout) putSpares(coded []byte, group int, tops uint64) {
	switch l.spareBits {
	case 3:
		x, to := squeeze(tops, 3), coded[l.spares+3*group:][:3]
		to[0], to[1], to[2] = byte(x), byte(x>>8), byte(x>>16)
	case 4:
		le.PutUint32(coded[l.spares+4*group:], squeeze(tops, 4))
	}
}

func (l *layout) getSpares(coded []byte, group int) uint64 {
	switch l.spareBits {
	case 3:
		from := coded[l.spares+3*group:][:3]
		return spread(uint64(from[0])|uint64(from[1])<<8|uint64(from[2])<<16, 3)
	case 4:
		return spread(uint64(le.Uint32(coded[l.spares+4*group:])), 4)
	}
	return 0
}

func squeeze(x uint64, bits uint) uint32 {
	x &= (1<<bits - 1) * eachByte
	x = (x | x>>(8-bits)) & ((1<<(2*bits) - 1) * each16)
	x = (x | x>>(16-2*bits)) & ((1<<(4*bits) - 1) * each32)
	return uint32(x | x>>(32-4*bits))
}

func spread(x uint64, bits uint) uint64 {
	x = (x | x<<(32-4*bits)) & ((1<<(4*bits) - 1) * each32)
	x = (x | x<<(16-2*bits)) & ((1<<(2*bits) - 1) * each16)
	return (x | x<<(8-bits)) & ((1<<bits - 1) * eachByte)
}
