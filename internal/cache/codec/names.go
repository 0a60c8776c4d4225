package codec

import (
	"strings"
	"unicode"
)

// A name of Bytes is a type that the codec knows it cannot code. It overrules an earlier word.
var typeNames = map[string]Type{
	"bfloat16": BFloat16, "bf16": BFloat16,
	"float16": Float16, "fp16": Float16, "f16": Float16, "half": Float16,
	"float8": Float8E4M3, "fp8": Float8E4M3,
	"float32": Bytes, "fp32": Bytes, "f32": Bytes, "float": Bytes, "float64": Bytes, "double": Bytes, "int8": Bytes,
}

// TypeNamed returns the type that a description such as "torch.bfloat16 fp8_e5m2" stands for.
// The last word that names one wins, in any case. If none does, it is Bytes.
func TypeNamed(description string) Type {
	found := Bytes
	separates := func(r rune) bool { return !unicode.IsLetter(r) && !unicode.IsDigit(r) }
	for word := range strings.FieldsFuncSeq(strings.ToLower(description), separates) {
		// The dot and the underscore separate too, so "torch.float8_e5m2" is three words.
		switch t, known := typeNames[word]; {
		case known:
			found = t
		case strings.Contains(word, "e4m3"):
			found = Float8E4M3
		case strings.Contains(word, "e5m2"):
			found = Float8E5M2
		}
	}
	return found
}
