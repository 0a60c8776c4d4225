package main

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// A header is what Python needs of telpher.h. Names have lost their prefix.
type header struct {
	Numbers, Statuses []number
	Structs, Packed   []structure
}

type number struct {
	Name  string
	Value int
}

type structure struct {
	Name   string
	Fields []structField
	// Format is that of Python's struct module.
	Format string
}

// A structField's Type is an expression of ctypes.
type structField struct{ Name, Type string }

var (
	// packedStructs come in long arrays or with every call, and struct packs them several times faster than ctypes.
	packedStructs = []string{"event", "span", "post"}
	// nativeStructs are filled by libtelpher's python.c.
	nativeStructs = []string{"chunk", "request"}
)

// scalars has each C type's name in ctypes, and its letter in a packed format.
var scalars = map[string]struct{ ctype, letter string }{
	"char": {"c_char", "s"}, "uint8_t": {"c_uint8", "s"}, "int32_t": {"c_int32", "i"}, "int64_t": {"c_int64", "q"},
	"size_t": {"c_size_t", "N"}, "uintptr_t": {"c_size_t", "N"}, "double": {"c_double", "d"}, "telpher_handle": {"c_uint64", "Q"},
}

var (
	commentOrConst = regexp.MustCompile(`(?s)/\*.*?\*/|\bconst\b`)
	define         = regexp.MustCompile(`#define TELPHER_(\w+) (\d+)`)
	enumeration    = regexp.MustCompile(`enum \{([^}]*)\}`)
	enumerator     = regexp.MustCompile(`TELPHER_(\w+)(?: = (-?\d+))?`)
	typedef        = regexp.MustCompile(`typedef struct \{([^}]*)\} telpher_(\w+);`)
	declaration    = regexp.MustCompile(`(\w+)([^;]+);`)
	declarator     = regexp.MustCompile(`^([\s*]*)(\w+)(?:\[(?:TELPHER_)?(\w+)\])?\s*$`)
)

// parseHeader knows only the plain C that telpher.h is written in. Python's test_abi.py has a compiler check the outcome.
func parseHeader(text string) (h header, err error) {
	text = commentOrConst.ReplaceAllString(text, "")
	for _, m := range define.FindAllStringSubmatch(text, -1) {
		value, _ := strconv.Atoi(m[2]) // The pattern admits only digits.
		h.Numbers = append(h.Numbers, number{m[1], value})
	}
	for _, m := range enumeration.FindAllStringSubmatch(text, -1) {
		switch numbers := parseEnumerators(m[1]); numbers[0].Name {
		case "OK":
			h.Statuses = numbers
		case "TIER_NONE", "EVENT_STORED", "MISS_NONE", "PRIORITY_NONE":
			// These come from proto, with their comments.
		default:
			h.Numbers = append(h.Numbers, numbers...)
		}
	}
	for _, m := range typedef.FindAllStringSubmatch(text, -1) {
		s, err := h.parseStruct(m[2], m[1])
		if err != nil {
			return h, err
		}
		if slices.Contains(packedStructs, m[2]) {
			h.Packed = append(h.Packed, s)
		} else if !slices.Contains(nativeStructs, m[2]) {
			h.Structs = append(h.Structs, s)
		}
	}
	return h, nil
}

func parseEnumerators(body string) (numbers []number) {
	value := 0
	for _, m := range enumerator.FindAllStringSubmatch(body, -1) {
		if given, err := strconv.Atoi(m[2]); err == nil {
			value = given
		}
		numbers = append(numbers, number{m[1], value})
		value++
	}
	return numbers
}

func (h *header) parseStruct(name, body string) (structure, error) {
	s := structure{Name: camel(name)}
	for _, d := range declaration.FindAllStringSubmatch(body, -1) {
		for field := range strings.SplitSeq(d[2], ",") {
			m := declarator.FindStringSubmatch(field)
			scalar, known := scalars[d[1]]
			if m == nil || !known && !strings.Contains(m[1], "*") {
				return s, fmt.Errorf("telpher_%s has a field of an unknown form: %s", name, d[0])
			}
			ctype, letter := scalar.ctype, scalar.letter
			if depth := strings.Count(m[1], "*"); depth > 0 {
				ctype, letter = pointerTo(d[1], depth), "P"
			} else if length := m[3]; length != "" {
				ctype, letter = ctype+" * "+length, h.resolve(length)+letter
			}
			s.Fields, s.Format = append(s.Fields, structField{m[2], ctype}), s.Format+letter
		}
	}
	return s, nil
}

// resolve returns the digits of an array's length.
func (h *header) resolve(length string) string {
	for _, n := range h.Numbers {
		if n.Name == length {
			return strconv.Itoa(n.Value)
		}
	}
	return length
}

func pointerTo(base string, depth int) string {
	scalar, known := scalars[base]
	switch {
	case depth > 1:
		return "POINTER(" + pointerTo(base, depth-1) + ")"
	case base == "void":
		return "c_void_p"
	case scalar.letter == "s":
		return "c_char_p" // It takes bytes without a copy.
	case known:
		return "POINTER(" + scalar.ctype + ")"
	}
	return "POINTER(" + camel(strings.TrimPrefix(base, "telpher_")) + ")"
}
