//go:build !amd64

package crc32c

const hasWide = false

func updateWide(sum uint32, data []byte) (uint32, []byte) { return sum, data }
