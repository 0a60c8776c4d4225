package codec

import "testing"

func TestTypeNamed(t *testing.T) {
	for want, descriptions := range map[Type][]string{
		BFloat16:   {"bfloat16", "BF16", "torch.bfloat16 auto", "torch.float16 bfloat16"},
		Float16:    {"float16", "torch.half", "FP16", "torch.float16 auto"},
		Float8E4M3: {"fp8", "torch.bfloat16 fp8", "torch.float8_e4m3fn", "float8_e4m3fnuz", "torch.float16 fp8_e4m3", "F8_E4M3", "torch.bfloat16 fp8_ds_mla"},
		Float8E5M2: {"torch.float16 fp8_e5m2", "torch.float8_e5m2fnuz", "e5m2"},
		Bytes:      {"", "auto", "float32", "torch.float32 auto", "torch.bfloat16 float32", "uint8", "halfway", "bfloat160"},
	} {
		for _, description := range descriptions {
			if got := TypeNamed(description); got != want {
				t.Errorf("%q is %v, want %v", description, got, want)
			}
		}
	}
}
