package plan

import (
	"context"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/internal/cache/policy"
)

// A numbered is a trace whose chunks are numbered from 0, so that slices can stand in for maps.
type numbered struct {
	requests   [][]uint32
	distinct   int
	references int
	strays     int // references that follow another chunk than they first did
}

func number(requests []trace.Request) numbered {
	t := numbered{requests: make([][]uint32, len(requests)), references: trace.References(requests)}
	numbers := make(map[uint64]uint32)
	var parents []uint32
	all := make([]uint32, 0, t.references)
	for i, r := range requests {
		parent := uint32(never)
		for _, id := range r.Chunks {
			n, ok := numbers[id]
			if !ok {
				n = uint32(len(numbers))
				numbers[id], parents = n, append(parents, parent)
			} else if parents[n] != parent {
				t.strays++
			}
			all, parent = append(all, n), n
		}
		t.requests[i] = all[len(all)-len(r.Chunks):]
	}
	t.distinct = len(numbers)
	return t
}

// A tier drives a policy as the owner does for its directories: a request's
// chunks are all added before any makes way.
type tier struct {
	policy  policy.Policy
	handles []policy.Handle // by chunk number
	room    int64
	run     []policy.Handle
}

func (t numbered) simulate(ctx context.Context, name string, capacity int64) (hits int, err error) {
	p, err := policy.New(name)
	if err != nil {
		return 0, err
	}
	cache := tier{policy: p, handles: make([]policy.Handle, t.distinct), room: capacity}
	for _, request := range t.requests {
		if err := ctx.Err(); err != nil {
			return 0, err
		}
		found := cache.lookUp(request)
		hits += found
		cache.store(request, found)
		cache.trim()
	}
	return hits, nil
}

func (t *tier) lookUp(request []uint32) int {
	t.run = t.run[:0]
	for _, chunk := range request {
		if t.handles[chunk] == policy.None {
			break
		}
		t.run = append(t.run, t.handles[chunk])
	}
	t.policy.Touch(t.run)
	return len(t.run)
}

func (t *tier) store(request []uint32, from int) {
	for i := from; i < len(request); i++ {
		chunk := policy.Chunk{Ref: request[i], ID: mix(request[i])}
		if i > 0 {
			chunk.Parent = t.handles[request[i-1]]
		}
		if h := t.handles[chunk.Ref]; h != policy.None {
			t.policy.Touch(append(t.run[:0], chunk.Parent, h))
			continue
		}
		t.handles[chunk.Ref] = t.policy.Add(chunk)
		t.room--
	}
}

func (t *tier) trim() {
	for ; t.room < 0; t.room++ {
		victim, _ := t.policy.Evict(func(uint32) bool { return true })
		t.handles[victim] = policy.None
	}
}

// mix spreads a chunk's number over 64 bits, as the hash of a key would be.
func mix(n uint32) uint64 {
	const golden = 0x9e3779b97f4a7c15
	x := (uint64(n) + 1) * golden
	x = (x ^ x>>29) * golden
	return x ^ x>>32
}
