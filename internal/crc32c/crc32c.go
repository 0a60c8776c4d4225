// Package crc32c computes the same checksum as hash/crc32's Castagnoli, faster
// where the CPU has AVX-512. A file's checksum is the largest cost beside the kernel's copy.
package crc32c

import (
	"hash/crc32"
	"unsafe"
)

var table = crc32.MakeTable(crc32.Castagnoli)

// Update extends sum over data. The checksum of no data is 0.
func Update(sum uint32, data []byte) uint32 {
	sum, done := updateWide(sum, data, nil)
	return crc32.Update(sum, table, data[done:])
}

// Copy is Update that also copies data to dst, which must be as long and not overlap it.
// If Wide holds and dst starts a cache line, that is one pass, which leaves dst out of the CPU's caches.
func Copy(sum uint32, dst, data []byte) uint32 {
	dst = dst[:len(data)]
	sum, done := updateWide(sum, data, unsafe.SliceData(dst))
	copy(dst[done:], data[done:])
	return crc32.Update(sum, table, data[done:])
}
