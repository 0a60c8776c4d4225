package offload

import (
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestPagesDifferCompressAndAreChecked(t *testing.T) {
	w := workload{"small", 2, 256 << 10, 8, 4, 0}
	for _, driver := range []string{"host", "cuda"} {
		for _, d := range allData {
			t.Run(driver+"/"+d.name, func(t *testing.T) {
				p := testutil.Must(newPages(t.Context(), devicetest.Open(t, driver), w))(t)
				defer p.close()
				p.data = d
				pool := make([]byte, p.pool.Size())
				testutil.Check(t, steps(p.reset, func() error { return p.queue.Read(t.Context(), pool, p.pool) }))

				seen := map[string]bool{}
				for at := int64(0); at < p.pool.Size(); at += w.pageBytes {
					seen[string(pool[at:][:32])] = true
				}
				testutil.Equal(t, "different pages", len(seen), 2*w.blocks*w.tensors)
				stored, _ := slabs.Encode(pool, codec.BFloat16, slabs.NewCut([]int64{w.pageBytes}, len(seen), slabs.CutBytes))
				// Trained models' pages have 1.45 to 1.5, and the benchmark is to have no easier ones.
				if ratio := float64(len(pool)) / float64(len(stored)); d == kvData && (ratio < 1.45 || ratio > 1.5) || d == randomData && ratio != 1 {
					t.Errorf("a ratio of %.3f", ratio)
				}

				page := func(tensor, block int) device.Memory {
					return slice(p.tensor(tensor), int64(block)*w.pageBytes, w.pageBytes)
				}
				for i := range w.tensors * w.blocks {
					testutil.Check(t, p.queue.Copy(page(i/w.blocks, p.targets[i%w.blocks]), page(i/w.blocks, p.sources[i%w.blocks])))
				}
				testutil.Check(t, p.check(w.blocks))
				last, b := slice(page(w.tensors-1, p.targets[w.blocks-1]), w.pageBytes-1, 1), []byte{0}
				testutil.Check(t, p.queue.Read(t.Context(), b, last))
				testutil.Check(t, p.queue.Write(t.Context(), last, []byte{b[0] ^ 1}))
				testutil.WantFailure(t, p.check(w.blocks), "wrong bytes")
			})
		}
	}
}
