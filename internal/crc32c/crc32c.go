// Package crc32c computes the same checksum as hash/crc32's Castagnoli, faster
// where the CPU has AVX-512. A file's checksum is the largest cost beside the kernel's copy.
package crc32c

import "hash/crc32"

var table = crc32.MakeTable(crc32.Castagnoli)

// Update extends sum over data. The checksum of no data is 0.
func Update(sum uint32, data []byte) uint32 {
	sum, rest := updateWide(sum, data)
	return crc32.Update(sum, table, rest)
}
