package codec

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestKernelsOnGPU(t *testing.T)    { testKernels(t, openGPU(t).launch, 1000, 32, 96, 256) }
func TestKernelsEmulated(t *testing.T) { testKernels(t, newEmulator(t), 30, 32, 256) }

func testKernels(t *testing.T, launch launcher, count int, blockThreads ...int) {
	for _, threads := range blockThreads {
		random := rand.New(rand.NewPCG(uint64(threads), 0))
		slabs := edgeSlabs()
		for range count {
			slabs = append(slabs, randomSlab(random))
		}
		t.Run(fmt.Sprint("encode/", threads), func(t *testing.T) { testEncodeKernel(t, launch, threads, random, slabs) })
		t.Run(fmt.Sprint("decode/", threads), func(t *testing.T) { testDecodeKernel(t, launch, threads, random, slabs) })
	}
}

func misalignment(random *rand.Rand) int { return pick(random, 0, 0, random.IntN(16)) }

func testEncodeKernel(t *testing.T, launch launcher, threads int, random *rand.Rand, slabs []slab) {
	var b batch
	for _, s := range slabs {
		b.add(s.shape, s.plain, guards(len(s.plain)), misalignment(random))
	}
	plain := slices.Clone(b.plain)
	launch(t, "encode", threads, &b)
	for i, j := range b.jobs {
		if want := encoded(t, slabs[i].plain, slabs[i].shape); !bytes.Equal(b.storedOf(j), want) {
			t.Logf("slab %d: %+v", i, j)
			testutil.WantBytes(t, b.storedOf(j), want)
		}
		copy(b.stored[j.storedOffset:], guards(int(j.size)))
	}
	testutil.WantBytes(t, b.stored, guards(len(b.stored)))
	testutil.WantBytes(t, b.plain, plain)
}

// testDecodeKernel gives each slab whole and damaged. The kernel must refuse what Decode refuses, and give its bytes for the rest.
func testDecodeKernel(t *testing.T, launch launcher, threads int, random *rand.Rand, slabs []slab) {
	var b batch
	for _, s := range slabs {
		stored := encoded(t, s.plain, s.shape)
		b.add(s.shape, guards(len(s.plain)), stored, misalignment(random))
		b.add(s.shape, guards(len(s.plain)), damage(random, stored, len(s.plain)), misalignment(random))
	}
	stored := slices.Clone(b.stored)
	launch(t, "decode", threads, &b)
	for i, j := range b.jobs {
		want := make([]byte, j.size)
		err := Decode(want, b.storedOf(j))
		if (err == nil) != (j.sound == 1) {
			t.Fatalf("slab %d: %+v, but Decode's error is %v", i, j, err)
		}
		if err == nil && !bytes.Equal(b.plainOf(j), want) {
			t.Logf("slab %d: %+v", i, j)
			testutil.WantBytes(t, b.plainOf(j), want)
		}
		copy(b.plainOf(j), guards(int(j.size)))
	}
	testutil.WantBytes(t, b.plain, guards(len(b.plain)))
	testutil.WantBytes(t, b.stored, stored)
}
