package main

// #include "telpher.h"
import "C"

import (
	"fmt"
	"unsafe"
)

// sizeOf returns the field that every struct of the header starts with.
func sizeOf[T any](p *T) *C.size_t { return (*C.size_t)(unsafe.Pointer(p)) }

// checkSize refuses NULL, and a struct that is not this header's. No other field may be touched before it.
func checkSize[T any](name string, p *T) error {
	if p == nil {
		return invalidf("%s is NULL", name)
	}
	if size := *sizeOf(p); uintptr(size) != unsafe.Sizeof(*p) {
		return invalidf("%s has a size of %d, and not %d: set it to the struct's sizeof, and recompile with this library's telpher.h",
			name, size, unsafe.Sizeof(*p))
	}
	return nil
}

// fill sets one of the caller's structs, with its size.
func fill[T any](out *T, value T) {
	*sizeOf(&value) = C.size_t(unsafe.Sizeof(value))
	*out = value
}

// structs views the caller's array of structs, and checks the size of the first.
func structs[T any](name string, first *T, count C.size_t) ([]T, error) {
	all, err := array(name, first, count)
	if len(all) > 0 {
		err = checkSize(name, first)
	}
	return all, err
}

// convert checks each struct of an array that the caller filled, and returns what each stands for.
func convert[To, From any](name string, first *From, count C.size_t, each func(i int, from *From) (To, error)) ([]To, error) {
	all, err := structs(name, first, count)
	if err != nil {
		return nil, err
	}
	converted := make([]To, count)
	for i := range all {
		if *sizeOf(&all[i]) != *sizeOf(first) {
			return nil, checkSize(fmt.Sprintf("%s[%d]", name, i), &all[i])
		}
		if converted[i], err = each(i, &all[i]); err != nil {
			return nil, err
		}
	}
	return converted, nil
}
