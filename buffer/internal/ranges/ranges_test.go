package ranges

import (
	"math/rand/v2"
	"testing"
)

func TestRunsEqualASliceAndAreAsFewAsCanBe(t *testing.T) {
	const size = 200
	random := rand.New(rand.NewPCG(1, 2))
	var m Map[int]
	var model [size]int
	for range 5000 {
		start, value := random.Int64N(size), random.IntN(3)
		end := min(size, start+1+random.Int64N(20))
		m.Set(Range{start, end}, value)
		for i := start; i < end; i++ {
			model[i] = value
		}
		next, previous := int64(0), -1
		for run, value := range m.Runs(Range{0, size}) {
			if run.Start != next || value == previous || !m.All(run, value) {
				t.Fatalf("run %v of %d follows one of %d that ends at %d", run, value, previous, next)
			}
			for ; next < run.End; next++ {
				if model[next] != value {
					t.Fatalf("offset %d has %d, want %d", next, value, model[next])
				}
			}
			previous = value
		}
		if next != size {
			t.Fatalf("the runs end at %d", next)
		}
	}
	if m.Set(Range{0, size}, 0); m.root != nil {
		t.Error("a cleared map still has nodes")
	}
}
