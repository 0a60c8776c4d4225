package partmover

import (
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// A load refuses what package slabs refuses, gives its bytes for the rest, and harms no other blocks either way.
func TestDamagedPartsStayInTheirBlocks(t *testing.T) {
	everywhere(t, 1<<20, func(r *rig) {
		refused := 0
		for round := range r.rounds(80) {
			r.localUsed, r.pinnedUsed = 0, 0
			chunks := r.chunks(r.group(codec.Type(1+round%4), 3, 6, int64(1+round/4%2*15), []int64{4096, 6000}), 0)
			encode(chunks...)
			verdicts := make([]error, len(chunks))
			for i, c := range chunks[1:] {
				stored, table := c.hostBytes()[:c.Form.Bytes], int(slabs.TableBytes(2))
				for range 1 + r.random.IntN(3) {
					stored[[]int{r.random.IntN(56), table + r.random.IntN(8), len(stored) - 1 - r.random.IntN(1500)}[i%3]] = byte(r.random.Uint32())
				}
				c.hold(stored, c.Form.Codec)
				verdicts[1+i] = slabs.Decode(c.Form.Codec, stored, c.plain)
			}
			r.wipe()
			loading, progress := r.load(r.Context(), r.random.IntN(2) == 0, chunks...)
			// Damage holds no layer up, and the sound parts are there when the queue goes on.
			testutil.Check(r, progress.WaitLayer(r.Context(), r.queue, 1))
			got := r.download()
			var results []Result
			for _, result := range loading {
				results = append(results, <-result)
			}
			for i, c := range chunks {
				switch err := results[i].Err; {
				case err == nil && verdicts[i] == nil:
					r.expect(c)
				case errors.Is(err, slabs.ErrDamaged) && i > 0 && (verdicts[i] != nil || strings.Contains(err.Error(), "Heads:")):
					refused++
					r.pages(got, c, func(_ Tensor, page, _ []byte) { copy(page, slices.Repeat([]byte{poison}, len(page))) })
				default:
					r.Fatalf("round %d, chunk %d: the load says %v, and Decode %v", round, i, err, verdicts[i])
				}
			}
			testutil.WantBytes(r, got, r.want)
		}
		if refused == 0 {
			r.Error("no damage was found")
		}
	})
}

// Each page and each slab's stored bytes are a whole allocation, so a memory checker sees any access beyond them.
func TestDamagedSlabsStayInTheirAllocations(t *testing.T) {
	for _, driver := range []string{"host", "cuda"} {
		t.Run(driver, func(t *testing.T) {
			dev := devicetest.Open(t, driver)
			r, refused := newRig(t, dev, tuningFor(dev), 1), 0
			for round := range 64 {
				plain := make([]byte, []int{slabs.CutBytes, 2 * 4101}[round/4%2])
				shape := codec.Shape{Type: codec.Type(1 + round%4)}
				codec.Generate(plain, shape, uint64(round))
				stored := make([]byte, len(plain))
				stored = damage(r.random, stored[:testutil.Must(codec.Encode(stored, plain, shape))(t)], round/8%4)

				err := codec.Decode(plain, stored)
				switch got, sound := r.decodeAlone(stored, len(plain)); {
				case sound != (err == nil):
					t.Fatalf("round %d: the kernel finds the slab sound: %t; Decode says %v", round, sound, err)
				case sound:
					testutil.WantBytes(t, got, plain)
				default:
					refused++
				}
			}
			if refused == 0 || refused == 64 {
				t.Errorf("%d of 64 slabs were refused", refused)
			}
		})
	}
}

func damage(random *rand.Rand, stored []byte, kind int) []byte {
	switch kind {
	case 0: // in the header
		stored[random.IntN(8)] ^= 1 << random.IntN(8)
	case 1: // anywhere
		stored[random.IntN(len(stored))]++
	case 2: // codes that overrun their strands
		from := len(stored) - 1 - random.IntN(len(stored)/2)
		copy(stored[from:], slices.Repeat([]byte{0xFF}, len(stored)-from))
	default:
		stored = stored[:1+random.IntN(len(stored)-1)]
	}
	return stored
}

// decodeAlone launches the decoder on one slab of two pages.
func (r *rig) decodeAlone(stored []byte, size int) (plain []byte, sound bool) {
	allocate := func(size int) device.Memory {
		return testutil.Must(r.queue.Device().Alloc(device.Local, int64(size)))(r)
	}
	scratch, first, second := allocate(len(stored)), allocate(size/2), allocate(size/2)
	testutil.Check(r, r.queue.Write(r.Context(), scratch, stored))

	b := r.loads.backlog.free[0]
	b.reset()
	b.arguments.scratch, b.arguments.sizes = scratch, scratch
	b.pages = append(b.pages, uint64(first.Address()), uint64(second.Address()))
	b.tasks = append(b.tasks, task{
		firstPage: b.pages[0], pageBytes: uint32(size / 2), rowBytes: uint32(size / 2),
		size: uint32(size), storedSize: uint32(len(stored)), aligned: size%32 == 0,
	})
	testutil.Check(r, r.loads.launch(decodeKernel, b))

	plain, queue := make([]byte, size), r.loads.kernelQueue
	testutil.Check(r, errors.Join(queue.Read(r.Context(), plain[:size/2], first), queue.Read(r.Context(), plain[size/2:], second)))
	testutil.Check(r, errors.Join(scratch.Free(), first.Free(), second.Free()))
	return plain, b.results[0] == 1
}
