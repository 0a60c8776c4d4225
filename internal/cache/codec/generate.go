package codec

import (
	"math"
	"math/rand/v2"
)

// What trained models' channels are like, as far as the codec can tell.
const (
	generatedRow = 256
	scaleOctaves = 0.6 // the deviation of the channels' scales
	keyOffset    = 1.2 // the deviation of the keys' means, in units of their scale
)

// Generate fills dst with data that depends only on shape and seed, and that
// compresses as a trained model's KV does: rows of keys and then values, in
// which each channel is normal, with a scale of its own, and each key has a mean.
// An unknown row has 256 elements. What is not a float is random.
func Generate(dst []byte, shape Shape, seed uint64) {
	random := rand.New(rand.NewPCG(seed, 0))
	if shape.Type.IsFloat() {
		dst = generateElements(dst, shape, random)
	}
	for i := range dst {
		dst[i] = byte(random.Uint32())
	}
}

// generateElements returns the end of dst that is too short for an element.
func generateElements(dst []byte, shape Shape, random *rand.Rand) []byte {
	row, size := shape.RowElements, types[shape.Type].bytes
	if row <= 0 {
		row = generatedRow
	}
	channels := make([]struct{ scale, mean float64 }, min(row, len(dst)))
	for i := range channels {
		channels[i].scale = math.Exp2(scaleOctaves * random.NormFloat64())
		if i < row/2 {
			channels[i].mean = keyOffset * random.NormFloat64()
		}
	}
	for len(dst) >= size {
		for _, c := range channels[:min(len(channels), len(dst)/size)] {
			element := shape.Type.truncate(c.scale * (c.mean + random.NormFloat64()))
			dst[0], dst[size-1] = byte(element), byte(element>>(8*size-8))
			dst = dst[size:]
		}
	}
	return dst
}

// truncate returns the bits of the nearest finite element between x and zero.
func (t Type) truncate(x float64) uint64 {
	width, exponentBits := 8*types[t].bytes, int(types[t].exponentBits)
	mantissaBits, bias := width-1-exponentBits, 1<<(exponentBits-1)-1
	bits := math.Float64bits(x)
	exponent := int(bits>>52&0x7ff) - 1023 + bias
	// The leading one adds to the exponent, unless the shift makes a denormal.
	magnitude := (bits&(1<<52-1)|1<<52)>>(52-mantissaBits+max(1-exponent, 0)) + uint64(max(exponent-1, 0))<<mantissaBits
	return bits>>63<<(width-1) | min(magnitude, (1<<exponentBits-1)<<mantissaBits-1)
}
