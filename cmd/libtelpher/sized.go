package main

// #include "telpher.h"
import "C"

import (
	"slices"
	"unsafe"
)

// maxGrowthBytes is more than all releases together will add to a struct.
const maxGrowthBytes = 4096

// firstSize is a struct's size in the release that added it, which is the least that a caller can have. It never changes.
func firstSize(of any) uintptr {
	switch of.(type) {
	case *C.telpher_group, *C.telpher_tensor, *C.telpher_peer:
		return 32
	case *C.telpher_layout:
		return 40
	case *C.telpher_event, *C.telpher_memory:
		return 48
	case *C.telpher_request:
		return 56
	case *C.telpher_query, *C.telpher_match, *C.telpher_span:
		return 64
	case *C.telpher_identity, *C.telpher_agent_options:
		return 72
	case *C.telpher_chunk:
		return 88
	case *C.telpher_post:
		return 96
	case *C.telpher_options:
		return 120
	case *C.telpher_tier_stats, *C.telpher_region:
		return 160
	case *C.telpher_stats:
		return 248
	case *C.telpher_route:
		return 1048
	case *C.telpher_notification:
		return 65808
	}
	panic("firstSize lacks a struct")
}

// A sized is the caller's array of a struct T that starts with its size. With the header of another
// release its structs are shorter or longer than T, so their fields are reached only through a sized.
type sized[T any] struct {
	name   string
	bytes  []byte
	stride int
}

func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

func sizeOf[T any](p *T) *C.size_t { return (*C.size_t)(unsafe.Pointer(p)) }

func sizedArray[T any](name string, first *T, count C.size_t) (sized[T], error) {
	if _, err := array(name, (*byte)(unsafe.Pointer(first)), count); err != nil || count == 0 {
		return sized[T]{}, err
	}
	size, least := uintptr(*sizeOf(first)), firstSize((*T)(nil))
	if size < least || size > least+maxGrowthBytes || size%unsafe.Alignof(*first) != 0 {
		return sized[T]{}, invalidf("%s has a size of %d: set it to the struct's sizeof, %d in this release", name, size, unsafe.Sizeof(*first))
	}
	return sized[T]{name, unsafe.Slice((*byte)(unsafe.Pointer(first)), size*uintptr(count)), int(size)}, nil
}

func (s sized[T]) at(i int) []byte { return s.bytes[i*s.stride:][:s.stride] }

// element splits an element into the struct that this release knows, and the newer rest.
// A shorter one is copied, with zeros for the fields that it lacks.
func (s sized[T]) element(i int) (known *T, rest []byte) {
	b := s.at(i)
	if size := int(unsafe.Sizeof(*known)); len(b) >= size {
		return (*T)(unsafe.Pointer(&b[0])), b[size:]
	}
	known = new(T)
	copy(bytesOf(known), b)
	return known, nil
}

// read refuses a newer field that is set, rather than ignore what the caller asked for.
func (s sized[T]) read(i int) (*T, error) {
	known, rest := s.element(i)
	if size := *sizeOf(known); size != C.size_t(s.stride) {
		return nil, invalidf("%s[%d] has a size of %d, and the first %d", s.name, i, size, s.stride)
	}
	if slices.ContainsFunc(rest, func(b byte) bool { return b != 0 }) {
		return nil, invalidf("%s sets a field that ABI version %d does not have", s.name, C.TELPHER_ABI_VERSION)
	}
	return known, nil
}

// write sets an element to as much of value as it has room for, and its newer fields to zero.
func (s sized[T]) write(i int, value T) {
	*sizeOf(&value) = C.size_t(s.stride)
	b := s.at(i)
	clear(b[copy(b, bytesOf(&value)):])
}

// update is write for a struct that is too large to copy each time. The fields that set leaves alone stay as they are.
func (s sized[T]) update(i int, set func(*T)) {
	known, rest := s.element(i)
	set(known)
	clear(rest)
	if s.stride < int(unsafe.Sizeof(*known)) {
		copy(s.at(i), bytesOf(known))
	}
}

// input returns one struct that the caller filled, with all of this release's fields.
func input[T any](name string, p *T) (*T, error) {
	s, err := sizedArray(name, p, 1)
	if err != nil {
		return nil, err
	}
	return s.read(0)
}

// convert checks each struct of an array that the caller filled, and returns what each stands for.
func convert[To, From any](name string, first *From, count C.size_t, each func(i int, from *From) (To, error)) ([]To, error) {
	s, err := sizedArray(name, first, count)
	if err != nil {
		return nil, err
	}
	converted := make([]To, count)
	for i := range converted {
		from, err := s.read(i)
		if err != nil {
			return nil, err
		}
		if converted[i], err = each(i, from); err != nil {
			return nil, err
		}
	}
	return converted, nil
}
