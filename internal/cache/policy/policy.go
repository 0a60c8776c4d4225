// Package policy decides which chunk a tier gives up next. The owner and
// `telpher plan` run the same code.
package policy

// A Handle names a chunk within one Policy, from Add until it is evicted or removed.
type Handle int32

// None is the handle of no chunk.
const None Handle = 0

// A Chunk is what a Policy is told about a newcomer.
type Chunk struct {
	// Ref is the caller's name for the chunk, which Evict hands back.
	Ref uint32
	// ID is a well-mixed hash that stays the same when the chunk returns after an eviction.
	ID uint64
	// Parent is the chunk before this one, or None if that is not in this tier.
	Parent Handle
	// Orphan says that there is a chunk before this one, but not in this tier.
	// An orphan, and whatever follows it, is the first to go.
	Orphan bool
	// Along says that it is of the same request as the last one, though not its child.
	Along bool
	// Apart puts it among the chunks that something else evicts too, as a quota does. Their fate is no lesson about the others'.
	Apart bool
}

// A Policy orders the chunks of one tier. It knows no capacity: the caller adds
// a chunk, then evicts until the tier fits. It is not safe for concurrent use.
type Policy interface {
	// Add records the first use of a chunk since it entered the tier.
	Add(Chunk) Handle
	// Touch records one request's use of a run of chunks, each the parent of the next.
	Touch(run []Handle)
	// Demote makes a run of chunks the first to go, from its end, unless they are used again.
	Demote(run []Handle)
	// Evict removes and returns the least valuable chunk that may go. One that may not is set aside:
	// no later call asks about it, or spends time on it, until it is restored.
	Evict(mayGo func(ref uint32) bool) (ref uint32, ok bool)
	// Restore makes a chunk that has been set aside a candidate again. It ignores any other.
	Restore(Handle)
	// Remove takes out a chunk that left for another reason, such as damage.
	Remove(Handle)
	// Forget is Remove that remembers nothing of the chunk, and so learns nothing from its return.
	Forget(Handle)
	// Drain removes and yields those that are not aside, the least valuable first.
	Drain(yield func(ref uint32) bool)
	// Len and Inspect are for checking a caller's books.
	Len() int
	Inspect(Handle) (ref uint32, aside, known bool)
}
