//go:build !amd64

package crc32c

// Wide reports whether this CPU has the fast path.
func Wide() bool { return false }

func updateWide(sum uint32, _ []byte, _ *byte) (uint32, int) { return sum, 0 }
