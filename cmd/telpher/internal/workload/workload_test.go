package workload

import (
	"reflect"
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
)

func TestWorkloadsAreSeededAndNamePrefixes(t *testing.T) {
	const requests = 500
	for name, generate := range map[string]func(seed uint64) []trace.Request{
		"chat":      func(seed uint64) []trace.Request { return Chat(seed, requests) },
		"agents":    func(seed uint64) []trace.Request { return Agents(seed, requests, 4, 100) },
		"documents": func(seed uint64) []trace.Request { return Documents(seed, requests, 20, 10) },
		"scans":     func(seed uint64) []trace.Request { return Scans(seed, requests, 20, 10) },
		"loop":      func(seed uint64) []trace.Request { return Loop(seed, requests, 20, 10) },
		"shifting":  func(seed uint64) []trace.Request { return Shifting(seed, requests, 20, 10, 100) },
	} {
		got := generate(1)
		if len(got) != requests || !reflect.DeepEqual(got, generate(1)) || reflect.DeepEqual(got, generate(2)) {
			t.Errorf("%s does not give %d requests that depend on the seed alone", name, requests)
		}
		parents := map[uint64]uint64{}
		for _, r := range got {
			var parent uint64
			for _, id := range r.Chunks {
				if first, seen := parents[id]; seen && first != parent {
					t.Fatalf("%s: %d follows both %d and %d", name, id, first, parent)
				}
				parents[id], parent = parent, id
			}
		}
		if len(parents) > trace.References(got)*3/4 {
			t.Errorf("%s has little reuse: %d chunks in %d references", name, len(parents), trace.References(got))
		}
	}
}

func TestChatRequestsAreBounded(t *testing.T) {
	for _, r := range Chat(1, 5000) {
		if n := len(r.Chunks); n == 0 || n > ChatMaxChunks {
			t.Fatalf("a request of %d chunks", n)
		}
	}
}
