package owner

import (
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

func TestIndexAgainstAMap(t *testing.T) {
	x, model, random := newIndex(1), map[proto.Part]*entry{}, rand.New(rand.NewPCG(1, 1))
	for step := range 100_000 {
		part := proto.Part{Shelf: proto.Shelf{Ranks: uint8(1 + random.IntN(2))}, Key: proto.Key{byte(random.IntN(256)), byte(random.IntN(8))}}
		s, found := x.shelf(part.Shelf), make([]*entry, 1)
		if x.findAll(&s, []proto.Key{part.Key}, found); found[0] != model[part] || x.count != len(model) {
			t.Fatalf("step %d: found %p among %d, want %p among %d", step, found[0], x.count, model[part], len(model))
		}
		// The table fills and empties in turn.
		if random.IntN(5) != 0 == (step/20_000%2 == 0) {
			model[part] = x.obtain(&s, &part.Key)
		} else if found[0] != nil {
			x.remove(found[0])
			delete(model, part)
		}
	}
}
