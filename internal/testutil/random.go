package testutil

import (
	"encoding/binary"
	"math/rand/v2"
)

// RandomBytes returns size bytes that depend only on seed.
func RandomBytes(seed uint64, size int) []byte {
	var key [32]byte
	binary.LittleEndian.PutUint64(key[:], seed)
	data := make([]byte, size)
	_, _ = rand.NewChaCha8(key).Read(data) // It never fails.
	return data
}
