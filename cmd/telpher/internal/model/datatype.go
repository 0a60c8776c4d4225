package model

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/codec"
)

// dataTypes has the ratios that docs/reference/performance.md gives for trained models' pages of unknown shape.
var dataTypes = map[string]struct {
	bytes int64
	codec codec.Type
	ratio float64
}{
	"bfloat16":      {2, codec.BFloat16, 1.46},
	"float16":       {2, codec.Float16, 1.15},
	"float8_e4m3fn": {1, codec.Float8E4M3, 1.16},
	"float8_e5m2":   {1, codec.Float8E5M2, 1.35},
}

// Codec returns the type of the cache's elements.
func (m Model) Codec() codec.Type { return dataTypes[m.DataType].codec }

// Ratio returns the plain size of the model's cache over what it is expected to take.
func (m Model) Ratio() float64 { return dataTypes[m.DataType].ratio }

// quantization holds the ways in which a checkpoint asks for a quantised cache.
type quantization struct {
	Algorithm any `json:"kv_cache_quant_algo"`
	Scheme    any `json:"kv_cache_scheme"`
}

// cacheType returns the type that vLLM gives the cache when it is not told one.
func cacheType(weights string, q *quantization) (string, error) {
	switch asked := cmp.Or(q.Scheme, q.Algorithm); {
	case isFP8(asked):
		return "float8_e4m3fn", nil
	case asked != nil:
		return "", fmt.Errorf("its cache is quantised as %.80v, so give --chunk-bytes in place of --model", asked)
	}
	name := strings.TrimPrefix(weights, "torch.")
	switch {
	case name == "" || name == "float32":
		return "float16", nil
	case dataTypes[name].bytes == 0:
		return "", fmt.Errorf("unknown dtype %q", name)
	}
	return name, nil
}

func isFP8(asked any) bool {
	name, _ := asked.(string)
	scheme, _ := asked.(map[string]any)
	return strings.EqualFold(name, "fp8") || scheme["type"] == "float" && scheme["num_bits"] == 8.0
}
