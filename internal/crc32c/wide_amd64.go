package crc32c

import (
	"hash/crc32"
	"unsafe"

	"golang.org/x/sys/cpu"
)

const (
	// strideBytes is what fold keeps in four registers.
	strideBytes    = 256
	cacheLineBytes = 64
	minWideBytes   = 16 * strideBytes
)

// Wide reports whether this CPU has the fast path.
func Wide() bool { return cpu.X86.HasAVX512F && cpu.X86.HasAVX512VPCLMULQDQ }

// multipliers carry the two halves of a 16-byte lane one stride forward. The 32
// is the width of a multiplier, and the 1 what a bit-reversed product is short by.
var multipliers = [2]uint64{power(8*strideBytes + 32 - 1), power(8*strideBytes - 32 - 1)}

// power returns x to the n modulo the polynomial, bit-reversed as the CRC is.
func power(n int) uint64 {
	remainder := uint32(1) << 31
	for range n {
		remainder = remainder>>1 ^ remainder&1*crc32.Castagnoli
	}
	return uint64(remainder)
}

// fold reduces strides of data, with start added to their first four bytes, to one stride that
// leaves the same remainder. Unless copyTo is nil, it also copies them there, past the CPU's caches.
//
//go:noescape
func fold(into *[strideBytes]byte, data *byte, strides int, start uint32, multipliers *[2]uint64, copyTo *byte)

// updateWide extends sum over most of data, copies that much to copyTo unless that is nil, and returns how much it was.
func updateWide(sum uint32, data []byte, copyTo *byte) (uint32, int) {
	if !Wide() || len(data) < minWideBytes || uintptr(unsafe.Pointer(copyTo))%cacheLineBytes != 0 {
		return sum, 0
	}
	var folded [strideBytes]byte
	strides := len(data) / strideBytes
	fold(&folded, &data[0], strides, ^sum, &multipliers, copyTo)
	return crc32.Update(^uint32(0), table, folded[:]), strides * strideBytes
}
