package codec

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

var realKV = flag.String("kv", "", "a directory that testdata/dump_kv.py wrote")

// targets are the least ratios of whole chunks. The one for e5m2 is higher, since more of it is exponent.
var targets = map[Type]float64{BFloat16: 1.45, Float16: 1.12, Float8E4M3: 1.12, Float8E5M2: 1.35}

// A tally adds up slabs, each with its padding to 16 bytes and 4 bytes in a table of sizes.
type tally struct{ plain, stored int }

func (s *tally) add(t *testing.T, plain []byte, shape Shape) {
	s.plain += len(plain)
	s.stored += (len(roundTrip(t, plain, shape))+15)&^15 + 4
}

func (s *tally) ratio() float64 { return float64(s.plain) / float64(s.stored) }

// A dump is KV by layer, head, token and channel.
type dump struct {
	Shape
	heads, tokens int
	data          []byte
}

func (d dump) rowBytes() int { return d.RowElements * types[d.Type].bytes }

func (d dump) slabs(t *testing.T, sum *tally, tokens int) {
	for slab := range slices.Chunk(d.data, tokens*d.rowBytes()) {
		sum.add(t, slab, d.Shape)
	}
}

// pages hold 64 tokens of all a layer's heads, and the encoder is told only their type.
func (d dump) pages(t *testing.T, sum *tally, runTokens int) {
	const pageTokens = 64
	var page []byte
	for layer := range slices.Chunk(d.data, d.heads*d.tokens*d.rowBytes()) {
		for token := 0; token < d.tokens; token += runTokens {
			for head := range d.heads {
				page = append(page, layer[(head*d.tokens+token)*d.rowBytes():][:runTokens*d.rowBytes()]...)
			}
			if (token+runTokens)%pageTokens == 0 {
				sum.add(t, page, Shape{Type: d.Type})
				page = page[:0]
			}
		}
	}
}

func TestRealKV(t *testing.T) {
	if *realKV == "" {
		t.Skip("no -kv directory")
	}
	for _, model := range testutil.Must(os.ReadDir(*realKV))(t) {
		for _, typ := range floatTypes {
			t.Run(model.Name()+"/"+typ.String(), func(t *testing.T) {
				measure(t, typ, testutil.Must(filepath.Glob(filepath.Join(*realKV, model.Name(), "*."+typ.String())))(t))
			})
		}
	}
}

func measure(t *testing.T, typ Type, paths []string) {
	if len(paths) == 0 {
		t.Fatal("no dumps")
	}
	var of64, of16, byToken, byHead tally
	for _, path := range paths {
		d := dump{Shape: Shape{Type: typ}, data: testutil.Must(os.ReadFile(path))(t)}
		testutil.Must(fmt.Sscanf(path[strings.LastIndex(path, "-"):], "-%dx%dx%d", &d.heads, &d.tokens, &d.RowElements))(t)
		var whole tally
		d.slabs(t, &whole, 256)
		d.slabs(t, &of64, 64)
		d.slabs(t, &of16, 16)
		d.pages(t, &byToken, 1)
		d.pages(t, &byHead, 64)
		generated := generatedRatio(t, d.Shape)
		t.Logf("%s: %.3f; generated: %.3f", filepath.Base(path), whole.ratio(), generated)
		if whole.ratio() < targets[typ] {
			t.Errorf("the ratio is below %v", targets[typ])
		}
		if off := generated/whole.ratio() - 1; max(off, -off) > 0.02 {
			t.Errorf("Generate's ratio is off by %.1f%%", 100*off)
		}
	}
	t.Logf("64 tokens: %.3f; 16 tokens: %.3f; opaque pages by token: %.3f; by head: %.3f",
		of64.ratio(), of16.ratio(), byToken.ratio(), byHead.ratio())
}

func generatedRatio(t *testing.T, shape Shape) float64 {
	var sum tally
	for seed := range uint64(4) {
		sum.add(t, generated(shape, 256*shape.RowElements*types[shape.Type].bytes, seed), shape)
	}
	return sum.ratio()
}
