package main

// #include <stdlib.h>
// #include "telpher.h"
import "C"

import (
	"maps"
	"slices"
	"strings"
	"unsafe"

	"github.com/telpher-io/telpher/kvcache"
)

// A listing owns the memory that telpher_identities has given to C.
type listing struct{ blocks []unsafe.Pointer }

func (*listing) kind() string { return "listing" }

func (l *listing) free() {
	for _, block := range l.blocks {
		C.free(block)
	}
}

// allocate returns an array with a place more than was asked for, so that an empty one has an address too.
func allocate[T any](l *listing, count int) []T {
	block := C.calloc(C.size_t(count+1), C.size_t(unsafe.Sizeof(*new(T))))
	l.blocks = append(l.blocks, block)
	return unsafe.Slice((*T)(block), count+1)
}

func (l *listing) text(s string) *C.char {
	copied := C.CString(strings.ToValidUTF8(strings.ReplaceAll(s, "\x00", "\uFFFD"), "\uFFFD"))
	l.blocks = append(l.blocks, unsafe.Pointer(copied))
	return copied
}

func (l *listing) describe(id kvcache.IdentityStats) C.telpher_identity_stats {
	fields := allocate[*C.char](l, 2*len(id.Fields))
	for i, name := range slices.Sorted(maps.Keys(id.Fields)) {
		fields[2*i], fields[2*i+1] = l.text(name), l.text(id.Fields[name])
	}
	return C.telpher_identity_stats{
		digest: l.text(id.Digest), label: l.text(id.Label), fields: &fields[0], field_count: C.size_t(len(id.Fields)),
		splits: C.int64_t(id.Splits), open: oneIf(id.Open),
		chunks: C.int64_t(id.Chunks), ram_bytes: C.int64_t(id.RAMBytes), disk_bytes: C.int64_t(id.DiskBytes),
	}
}

//export telpherIdentities
func telpherIdentities(handle C.telpher_handle, first **C.telpher_identity_stats, count *C.size_t, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		if first == nil || count == nil {
			return nil, invalidf("identities or count is NULL")
		}
		*first, *count = nil, 0
		c, err := find[*cache](handle, "cache")
		if err != nil {
			return nil, err
		}
		ctx, cancel := within(answerTimeout)
		defer cancel()
		identities, err := c.Identities(ctx)
		if err != nil {
			return nil, err
		}
		l := new(listing)
		described := allocate[C.telpher_identity_stats](l, len(identities))
		for i, id := range identities {
			fill(&described[i], l.describe(id))
		}
		*first, *count = &described[0], C.size_t(len(identities))
		return l, nil
	})
}
