package owner

import (
	"unique"
	"unsafe"

	"github.com/zeebo/xxh3"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	slabEntries = 1 << 10
	// probeBatch is how many keys findAll fetches from memory side by side.
	probeBatch = 64
)

// An index finds entries by shelf and key. It is an open-addressed table over
// slabs, not a Go map: a slot takes 8 bytes, entries have small numbers that the
// policies can keep, and the cache misses of a long lookup can overlap.
type index struct {
	seed uint64
	// A slot is 32 bits of hash above an entry's ref, or 0.
	slots []uint64
	slabs []*[slabEntries]entry
	count int
	// removed counts removals. While it stands still, pointers to entries stay valid.
	removed uint64
	// refs counts the refs handed out so far, of which spare lists those free again. Ref 0 is none.
	refs  uint32
	spare []uint32
	// ownHandles has the entries' names in their tenants' own orders.
	ownHandles column[[rankings]policy.Handle]
	// fetched receives loads that are made only to warm the cache.
	fetched uint64
}

// A column is a field of the entries that most caches never use, and so take no memory for. It has a page for each slab, or nil.
type column[T any] []*[slabEntries]T

func (c *column[T]) at(ref uint32) *T {
	slab := int(ref / slabEntries)
	for len(*c) <= slab {
		*c = append(*c, nil)
	}
	if (*c)[slab] == nil {
		(*c)[slab] = new([slabEntries]T)
	}
	return &(*c)[slab][ref%slabEntries]
}

// get is at for reading.
func (c *column[T]) get(ref uint32) (value T) {
	if slab := int(ref / slabEntries); slab < len(*c) && (*c)[slab] != nil {
		value = (*c)[slab][ref%slabEntries]
	}
	return value
}

// A shelf is a proto.Shelf in the form that entries keep, with its hash.
type shelf struct {
	proto.Shelf
	handle unique.Handle[proto.Shelf]
	hash   uint64
}

func newIndex(seed uint64) index { return index{seed: seed, slots: make([]uint64, 64)} }

func (x *index) shelf(s proto.Shelf) shelf {
	return shelf{s, unique.Make(s), x.hashShelf(s)}
}

// hashShelf uses xxh3, since the seeds of hash/maphash cannot be given, and the policies' choices depend on hashes.
func (x *index) hashShelf(s proto.Shelf) uint64 {
	hash := xxh3.HashSeed(s.Namespace[:], x.seed+uint64(s.Group)<<8+uint64(s.Ranks))
	if s.Tenant != (proto.Tenant{}) {
		hash = xxh3.HashSeed(s.Tenant[:], hash)
	}
	return hash
}

func (x *index) hash(s *shelf, key *proto.Key) uint64 { return xxh3.HashSeed(key[:], s.hash) }

// hashOf returns the hash of an entry, which is the same when its chunk returns after an eviction.
func (x *index) hashOf(e *entry) uint64 {
	return xxh3.HashSeed(e.key[:], x.hashShelf(e.shelf.Value()))
}

func (x *index) at(ref uint32) *entry { return &x.slabs[ref/slabEntries][ref%slabEntries] }

// home returns the first slot for a hash, or for what a slot holds.
func (x *index) home(hash uint64) int { return int(hash>>32) & (len(x.slots) - 1) }

func (x *index) after(i int) int { return (i + 1) & (len(x.slots) - 1) }

func (x *index) find(s *shelf, key *proto.Key) *entry { return x.findHashed(s, key, x.hash(s, key)) }

func (x *index) findHashed(s *shelf, key *proto.Key, hash uint64) *entry {
	for i := x.home(hash); x.slots[i] != 0; i = x.after(i) {
		if x.slots[i]>>32 == hash>>32 {
			if e := x.at(uint32(x.slots[i])); e.shelf == s.handle && e.key == *key {
				return e
			}
		}
	}
	return nil
}

// findAll sets found[i] for keys[i], for at most probeBatch keys. Each pass issues
// independent loads, which the CPU overlaps where one find after another would stall.
func (x *index) findAll(s *shelf, keys []proto.Key, found []*entry) {
	var hashes, slots [probeBatch]uint64
	for i := range keys {
		hashes[i] = x.hash(s, &keys[i])
	}
	for i := range keys {
		slots[i] = x.slots[x.home(hashes[i])]
	}
	for i := range keys {
		for at := x.home(hashes[i]); slots[i] != 0 && slots[i]>>32 != hashes[i]>>32; slots[i] = x.slots[at] {
			at = x.after(at)
		}
	}
	var fetched uint64
	for _, slot := range slots[:len(keys)] {
		if slot != 0 {
			e := x.at(uint32(slot))
			fetched += uint64(e.key[0]) + uint64(e.dir)
		}
	}
	x.fetched = fetched
	for i := range keys {
		found[i] = x.findHashed(s, &keys[i], hashes[i])
	}
}

// obtain returns the entry of a key, adding an empty one if there is none.
func (x *index) obtain(s *shelf, key *proto.Key) *entry {
	hash := x.hash(s, key)
	if e := x.findHashed(s, key, hash); e != nil {
		return e
	}
	if x.count++; x.count > len(x.slots)/8*5 {
		old := x.slots
		x.slots = newSlots(2 * len(old))
		for _, slot := range old {
			if slot != 0 {
				x.place(slot)
			}
		}
	}
	ref := x.newRef()
	x.place(hash>>32<<32 | uint64(ref))
	e := x.at(ref)
	*e = entry{key: *key, shelf: s.handle, ref: ref}
	return e
}

// newSlots asks for huge pages for a large table, where nearly every probe would otherwise miss the TLB too.
func newSlots(count int) []uint64 {
	slots := make([]uint64, count)
	if size := 8 * count; size >= 4<<20 {
		_ = unix.Madvise(unsafe.Slice((*byte)(unsafe.Pointer(&slots[0])), size), unix.MADV_HUGEPAGE) // Only advice.
	}
	return slots
}

func (x *index) place(slot uint64) {
	i := x.home(slot)
	for x.slots[i] != 0 {
		i = x.after(i)
	}
	x.slots[i] = slot
}

func (x *index) newRef() uint32 {
	if last := len(x.spare) - 1; last >= 0 {
		ref := x.spare[last]
		x.spare = x.spare[:last]
		return ref
	}
	if x.refs++; int(x.refs/slabEntries) == len(x.slabs) {
		x.slabs = append(x.slabs, new([slabEntries]entry))
	}
	return x.refs
}

func (x *index) remove(e *entry) {
	gap := x.home(x.hashOf(e))
	for uint32(x.slots[gap]) != e.ref {
		gap = x.after(gap)
	}
	// Close the gap with each later slot whose search passes through it.
	mask := len(x.slots) - 1
	for i := x.after(gap); x.slots[i] != 0; i = x.after(i) {
		if (i-x.home(x.slots[i]))&mask >= (i-gap)&mask {
			x.slots[gap], gap = x.slots[i], i
		}
	}
	x.slots[gap] = 0
	x.count--
	x.removed++
	x.spare = append(x.spare, e.ref)
	*e = entry{}
}

// all yields every entry. The caller may remove the one it is given.
func (x *index) all(yield func(*entry) bool) {
	for ref := uint32(1); ref <= x.refs; ref++ {
		if e := x.at(ref); e.ref != 0 && !yield(e) {
			return
		}
	}
}
