package model

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	maxConfigBytes = 16 << 20
	maxLayers      = 1 << 12
	maxDimension   = 1 << 16
)

// config holds the keys of a config.json that bear on the cache, in each family's spelling.
type config struct {
	Text *config `json:"text_config"`
	LLM  *config `json:"llm_config"`

	Architectures []string `json:"architectures"`

	DataType      string        `json:"dtype"`
	TorchDataType string        `json:"torch_dtype"`
	Quantization  *quantization `json:"quantization_config"`

	HiddenLayers int `json:"num_hidden_layers"`
	NLayer       int `json:"n_layer"`
	NumLayers    int `json:"num_layers"`

	Heads int `json:"num_attention_heads"`
	NHead int `json:"n_head"`

	KVHeads          int  `json:"num_key_value_heads"`
	QueryGroups      int  `json:"multi_query_group_num"`
	StepGroups       int  `json:"num_attention_groups"`
	FalconKVHeads    int  `json:"num_kv_heads"`
	OldFalconKVHeads int  `json:"n_head_kv"`
	FalconNewDecoder bool `json:"new_decoder_architecture"`
	MultiQuery       bool `json:"multi_query"`

	HiddenSize int `json:"hidden_size"`
	NEmbd      int `json:"n_embd"`
	HeadDim    int `json:"head_dim"`
	KVChannels int `json:"kv_channels"`
	VHeadDim   int `json:"v_head_dim"`

	LatentRank int `json:"kv_lora_rank"`
	RopeDim    int `json:"qk_rope_head_dim"`

	LayerTypes []string `json:"layer_types"`
}

// unsizedKeys mark models that cache something other than the same keys and values in every layer.
var unsizedKeys = []string{
	"attn_layer_period", "attn_type_list", "block_configs", "block_types", "compress_ratios", "cross_attention_layers",
	"full_attention_interval", "global_head_dim", "H_cycles", "hybrid_override_pattern", "index_head_dim", "is_encoder_decoder",
	"layers_block_type", "linear_attn_config", "mamba_d_state", "num_kv_shared_layers", "state_size",
}

func loadConfig(path string) (Model, error) {
	if info, err := os.Stat(path); err != nil {
		return Model{}, err
	} else if info.IsDir() {
		path = filepath.Join(path, "config.json")
	}
	f, err := os.Open(path)
	if err != nil {
		return Model{}, err
	}
	defer f.Close()
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), maxConfigBytes+1))
	if err != nil {
		return Model{}, err
	}
	if len(data) > maxConfigBytes {
		return Model{}, fmt.Errorf("larger than %d bytes, so not a config.json", maxConfigBytes)
	}
	m, err := parseConfig(data)
	m.Name = configName(path)
	return m, err
}

func configName(path string) string {
	if abs, err := filepath.Abs(path); err == nil && filepath.Base(abs) == "config.json" {
		return filepath.Base(filepath.Dir(abs))
	}
	return strings.TrimSuffix(filepath.Base(path), ".json")
}

// pythonNumbers are no JSON, but Python writes them, as in Mamba's time_step_limit.
var pythonNumbers = regexp.MustCompile(`-?\b(Infinity|NaN)\b`)

func parseConfig(data []byte) (Model, error) {
	data = pythonNumbers.ReplaceAll(data, []byte("null"))
	// A multimodal model nests its language model, but may give the data type outside.
	var keys map[string]json.RawMessage
	var outer config
	if err := cmp.Or(json.Unmarshal(data, &keys), json.Unmarshal(data, &outer)); err != nil {
		return Model{}, fmt.Errorf("not a Hugging Face config.json: %w", err)
	}
	c := cmp.Or(outer.Text, outer.LLM, &outer)
	if err := c.checkUniform(keys); err != nil {
		return Model{}, err
	}
	m, err := c.dimensions()
	if err != nil {
		return Model{}, err
	}
	m.DataType, err = cacheType(cmp.Or(c.DataType, c.TorchDataType, outer.DataType, outer.TorchDataType), cmp.Or(outer.Quantization, c.Quantization, &quantization{}))
	return m, err
}

func (c *config) checkUniform(keys map[string]json.RawMessage) error {
	const advice = "its cache is not the same in every layer, so give --chunk-bytes in place of --model"
	for _, nested := range []string{"text_config", "llm_config"} {
		// Decoding into the same map adds the nested keys to the outer ones.
		if raw := keys[nested]; len(raw) > 0 && raw[0] == '{' {
			if err := json.Unmarshal(raw, &keys); err != nil {
				return err
			}
		}
	}
	for _, key := range unsizedKeys {
		switch string(keys[key]) {
		case "", "null", "false", "0":
		default:
			return fmt.Errorf("it sets %s: %s", key, advice)
		}
	}
	// A windowed layer's blocks are as large as any other's, and a prefix may end at any of them.
	for i, kind := range c.LayerTypes {
		switch kind {
		case "full_attention", "attention", "sliding_attention", "chunked_attention":
		default:
			return fmt.Errorf("layer %d is of type %q: %s", i, kind, advice)
		}
	}
	return nil
}

func (c *config) dimensions() (Model, error) {
	m := Model{layers: cmp.Or(c.HiddenLayers, c.NLayer, c.NumLayers)}
	if err := checkRange("num_hidden_layers", m.layers, maxLayers); err != nil {
		return Model{}, err
	}
	// LongCat has two attention blocks in each of its num_layers.
	if c.HiddenLayers == 0 && c.is("LongcatFlash") {
		m.layers *= 2
	}
	if c.is("MiniCPM3") {
		return Model{}, errors.New("vLLM caches MiniCPM3's latent attention expanded, so give --chunk-bytes in place of --model")
	}
	if c.LatentRank != 0 {
		m.latent, m.kvHeads, m.headSize = true, 1, c.LatentRank+c.RopeDim
		return m, cmp.Or(checkRange("kv_lora_rank", c.LatentRank, maxDimension), checkRange("qk_rope_head_dim", c.RopeDim, maxDimension))
	}
	heads := cmp.Or(c.Heads, c.NHead)
	if err := checkRange("num_attention_heads", heads, maxDimension); err != nil {
		return Model{}, err
	}
	m.kvHeads = cmp.Or(c.KVHeads, c.QueryGroups, c.StepGroups, c.FalconKVHeads, c.OldFalconKVHeads, heads)
	if c.MultiQuery && !c.FalconNewDecoder {
		m.kvHeads = 1
	}
	m.headSize = cmp.Or(c.HeadDim, c.KVChannels, cmp.Or(c.HiddenSize, c.NEmbd)/heads)
	if c.VHeadDim != 0 && c.VHeadDim != m.headSize {
		return Model{}, errors.New("v_head_dim differs from head_dim, so give --chunk-bytes in place of --model")
	}
	return m, cmp.Or(checkRange("num_key_value_heads", m.kvHeads, heads), checkRange("head_dim (or hidden_size over the heads)", m.headSize, maxDimension))
}

func (c *config) is(family string) bool {
	return slices.ContainsFunc(c.Architectures, func(name string) bool { return strings.HasPrefix(name, family) })
}

func checkRange(key string, value, limit int) error {
	if value == 0 {
		return fmt.Errorf("%s is missing or 0", key)
	}
	if value < 0 || value > limit {
		return fmt.Errorf("%s is %d, not between 1 and %d", key, value, limit)
	}
	return nil
}
