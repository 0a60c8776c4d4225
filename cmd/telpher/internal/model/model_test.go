package model

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

// saved writes a config.json into a new folder called my-model, and returns the folder.
func saved(t *testing.T, config string) string {
	folder := filepath.Join(t.TempDir(), "my-model")
	testutil.Check(t, os.Mkdir(folder, 0o700))
	testutil.Check(t, os.WriteFile(filepath.Join(folder, "config.json"), []byte(config), 0o600))
	return folder
}

const grouped = `"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096`

func TestShapes(t *testing.T) {
	for _, test := range []struct {
		model    string // a name, or the text of a config
		tp       int
		dataType string
		want     Shape
	}{
		{"llama-3.1-8b", 1, "bfloat16", Shape{64, 32 << 10, false}},
		{"Llama-3.1-70B", 8, "bfloat16", Shape{160, 4 << 10, false}},
		{"llama-3.1-70b", 16, "bfloat16", Shape{160, 4 << 10, false}},
		{"deepseek-v3", 8, "bfloat16", Shape{61, 18 << 10, true}},
		{`{` + grouped + `, "torch_dtype": "bfloat16", "head_dim": null, "text_config": null}`, 2, "bfloat16", Shape{64, 16 << 10, false}},
		{"\uFEFF{\r\n" + grouped + `, "dtype": "float32", "head_dim": 64}`, 1, "float16", Shape{64, 16 << 10, false}},
		{`{` + grouped + `, "quantization_config": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}`, 1, "float8_e4m3fn", Shape{64, 16 << 10, false}},
		{`{"text_config": {` + grouped + `}, "quantization_config": {"kv_cache_quant_algo": "FP8"}}`, 1, "float8_e4m3fn", Shape{64, 16 << 10, false}},
		{`{` + grouped + `, "quantization_config": {"quant_method": "fp8", "kv_cache_scheme": null}}`, 1, "float16", Shape{64, 32 << 10, false}},
		{`{"n_layer": 60, "n_head": 128, "n_head_kv": 8, "hidden_size": 8192}`, 1, "float16", Shape{120, 16 << 10, false}},
		{`{"num_hidden_layers": 45, "num_attention_heads": 64, "num_attention_groups": 8, "head_dim": 128}`, 1, "float16", Shape{90, 32 << 10, false}},
		{`{"architectures": ["LongcatFlashForCausalLM"], "num_layers": 28, "kv_lora_rank": 512, "qk_rope_head_dim": 64}`, 1, "float16", Shape{56, 18 << 10, true}},
		{`{"dtype": "bfloat16", "num_hidden_layers": 2, "text_config": {` + grouped + `}}`, 1, "bfloat16", Shape{64, 32 << 10, false}},
		{`{` + grouped + `, "layer_types": ["sliding_attention", "full_attention"]}`, 1, "float16", Shape{64, 32 << 10, false}},
		{`{"n_layer": 12, "n_head": 12, "n_embd": 768}`, 1, "float16", Shape{24, 24 << 10, false}},
		{`{"n_layer": 40, "n_head": 48, "n_embd": 6144, "multi_query": true}`, 1, "float16", Shape{80, 4 << 10, false}},
		{`{"num_hidden_layers": 27, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "v_head_dim": 128}`, 2, "float16", Shape{27, 18 << 10, true}},
	} {
		source := test.model
		if strings.Contains(source, "{") {
			source = saved(t, source)
		}
		m, err := Load(source)
		if err != nil {
			t.Errorf("%s: %v", test.model, err)
			continue
		}
		if got, err := m.Shape(test.tp); err != nil || got != test.want || m.DataType != test.dataType {
			t.Errorf("%s: got %v of %s, %v; want %v", test.model, got, m.DataType, err, test.want)
		}
	}
}

func TestAConfigIsNamedAfterItsFolder(t *testing.T) {
	folder := saved(t, `{`+grouped+`}`)
	for _, path := range []string{folder, filepath.Join(folder, "config.json")} {
		if m, err := Load(path); err != nil || m.Name != "my-model" {
			t.Errorf("%s: got %q, %v", path, m.Name, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	for config, want := range map[string]string{
		`{"num_hidden_layers": 32`:    "not a Hugging Face config.json",
		`{"num_hidden_layers": "32"}`: "num_hidden_layers",
		`null`:                        "num_hidden_layers is missing",
		`{"num_hidden_layers": -1}`:   "num_hidden_layers is -1",
		`{"num_hidden_layers": 2}`:    "num_attention_heads is missing",
		`{"n_layer": 2, "n_head": 2}`: "head_dim (or hidden_size over the heads) is missing",

		`{` + grouped + `, "dtype": "int3"}`:                                         `unknown dtype "int3"`,
		`{` + grouped + `, "architectures": ["MiniCPM3ForCausalLM"]}`:                "expanded",
		`{` + grouped + `, "compress_ratios": [0, 4]}`:                               "it sets compress_ratios",
		`{` + grouped + `, "quantization_config": {"kv_cache_quant_algo": "NVFP4"}}`: "quantised as NVFP4",
		`{` + grouped + `, "v_head_dim": 64}`:                                        "v_head_dim differs",
		`{` + grouped + `, "layer_types": ["full_attention", "linear_attention"]}`:   `layer 1 is of type "linear_attention"`,
		`{"text_config": {` + grouped + `, "hybrid_override_pattern": "M-M*"}}`:      "it sets hybrid_override_pattern",
		`{"mamba_d_state": 128, "time_step_limit": [0.0, Infinity]}`:                 "it sets mamba_d_state",
	} {
		if _, err := Load(saved(t, config)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", config, err, want)
		}
	}
	m, err := Load(Default)
	testutil.Check(t, err)
	for _, tp := range []int{0, -1, 3, 12, 2 * MaxRanks} {
		if _, err := m.Shape(tp); err == nil {
			t.Errorf("%d ranks were accepted", tp)
		}
	}
}
