package codec_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

func Example() {
	shape := codec.Shape{Type: codec.BFloat16, RowElements: 256}
	plain := make([]byte, 128<<10)
	codec.Generate(plain, shape, 1)

	stored := make([]byte, len(plain))
	size, err := codec.Encode(stored, plain, shape)
	if err != nil {
		log.Fatal(err)
	}
	back := make([]byte, len(plain))
	if err := codec.Decode(back, stored[:size]); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("ratio %.1f, equal: %v\n", float64(len(plain))/float64(size), bytes.Equal(back, plain))
	// Output: ratio 1.5, equal: true
}
