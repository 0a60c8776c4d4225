package codec

import (
	"fmt"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
)

// benchSlabs are chunks of 256 tokens, all different so that no branch is learnt.
func benchSlabs(typ Type, random bool) (slabs []slab) {
	shape, size := Shape{typ, 256}, 256*256*types[typ].bytes
	for seed := range uint64(16) {
		if random {
			slabs = append(slabs, slab{shape, testutil.RandomBytes(seed, size)})
		} else {
			slabs = append(slabs, slab{shape, generated(shape, size, seed)})
		}
	}
	return slabs
}

func eachWorkload(b *testing.B, run func(b *testing.B, slabs []slab)) {
	for _, typ := range floatTypes {
		b.Run(typ.String(), func(b *testing.B) { run(b, benchSlabs(typ, false)) })
	}
	b.Run("random", func(b *testing.B) { run(b, benchSlabs(BFloat16, true)) })
}

func BenchmarkEncode(b *testing.B) {
	eachWorkload(b, func(b *testing.B, slabs []slab) {
		dst := make([]byte, len(slabs[0].plain))
		b.SetBytes(int64(len(dst)))
		for i := 0; b.Loop(); i = (i + 1) % len(slabs) {
			testutil.Must(Encode(dst, slabs[i].plain, slabs[i].shape))(b)
		}
	})
}

func BenchmarkDecode(b *testing.B) {
	eachWorkload(b, func(b *testing.B, slabs []slab) {
		var stored [][]byte
		for _, s := range slabs {
			stored = append(stored, encoded(b, s.plain, s.shape))
		}
		plain := make([]byte, len(slabs[0].plain))
		b.SetBytes(int64(len(plain)))
		for i := 0; b.Loop(); i = (i + 1) % len(slabs) {
			testutil.Check(b, Decode(plain, stored[i]))
		}
	})
}

// BenchmarkKernels gives the rate in plain bytes, for one chunk of an 8B model, which
// is 256 slabs and may stay in the GPU's cache, and for 16 chunks, which do not.
func BenchmarkKernels(b *testing.B) {
	eachWorkload(b, func(b *testing.B, slabs []slab) {
		for _, count := range []int{256, 4096} {
			for _, kernel := range []string{"encode", "decode"} {
				b.Run(fmt.Sprintf("%s/%d", kernel, count), func(b *testing.B) { benchKernel(b, kernel, slabs, count) })
			}
		}
	})
}

func benchKernel(b *testing.B, name string, slabs []slab, count int) {
	const launches = 10 // to each wait for the GPU
	g := openGPU(b)
	size := len(slabs[0].plain)
	work := batch{plain: make([]byte, count*size), stored: make([]byte, count*size)}
	var stored [][]byte
	for _, s := range slabs {
		stored = append(stored, encoded(b, s.plain, s.shape))
	}
	for i := range count {
		s, at := slabs[i%len(slabs)], uint32(i*size)
		j := job{plainOffset: at, size: uint32(size), storedOffset: at, typ: uint32(s.shape.Type), rowElements: uint32(s.shape.RowElements)}
		if name == "encode" {
			copy(work.plainOf(j), s.plain)
		} else {
			j.storedSize = uint32(copy(work.stored[at:], stored[i%len(slabs)]))
		}
		work.jobs = append(work.jobs, j)
	}
	args, download := g.upload(b, &work)
	kernel := testutil.Must(g.module.Kernel(name))(b)
	b.SetBytes(int64(launches * count * size))
	for b.Loop() {
		for range launches {
			testutil.Check(b, g.queue.Launch(kernel, device.Grid{Blocks: count, Threads: 256}, args...))
		}
		testutil.Check(b, g.queue.Sync(b.Context()))
	}
	download()
	for i, j := range work.jobs {
		testutil.WantBytes(b, work.plainOf(j), slabs[i%len(slabs)].plain)
		testutil.WantBytes(b, work.storedOf(j), stored[i%len(slabs)])
	}
}
