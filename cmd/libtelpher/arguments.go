package main

// #include "telpher.h"
import "C"

import (
	"fmt"
	"strings"
	"unsafe"

	"github.com/telpher-io/telpher/kvcache"
)

// maxElements bounds every array, so that a garbage count is an error and not an allocation.
const maxElements = 1 << 24

// array views the caller's array, which is valid only during the call.
func array[T any](name string, first *T, count C.size_t) ([]T, error) {
	if count > maxElements {
		return nil, fmt.Errorf("%w: %d %s, where %d is the most", kvcache.ErrLimit, count, name, maxElements)
	}
	if first == nil && count > 0 {
		return nil, invalidf("%s is NULL, with a count of %d", name, count)
	}
	return unsafe.Slice(first, count), nil
}

// texts copies an array of C strings.
func texts(name string, first **C.char, count C.size_t) ([]string, error) {
	pointers, err := array(name, first, count)
	var copied []string
	for i, p := range pointers {
		if p == nil {
			return nil, invalidf("%s[%d] is NULL", name, i)
		}
		copied = append(copied, C.GoString(p))
	}
	return copied, err
}

// setText fills a C array with as much of text as fits, and a NUL.
func setText(out []C.char, text string) {
	if len(text) >= len(out) {
		text = strings.ToValidUTF8(text[:len(out)-1], "")
	}
	out[copy(unsafe.Slice((*byte)(unsafe.Pointer(&out[0])), len(out)), text)] = 0
}

func integers[To ~int | ~int64, From C.int32_t | C.int64_t](name string, first *From, count C.size_t) ([]To, error) {
	numbers, err := array(name, first, count)
	copied := make([]To, len(numbers))
	for i, n := range numbers {
		copied[i] = To(n)
	}
	return copied, err
}

type cKey = [C.TELPHER_KEY_BYTES]C.uint8_t

func keyOf(key *cKey) kvcache.Key { return *(*kvcache.Key)(unsafe.Pointer(key)) }
