// Package tier is the one interface to whatever keeps parts outside the arena:
// a directory, an object store, or other hosts. Package tiertest has the suite that each passes.
package tier

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// ErrReadOnly is what Write returns in a tier that takes no writes.
var ErrReadOnly = errors.New("the tier is read-only")

// Outage marks an error as one of the whole tier, which the owner then sets aside at once.
func Outage(err error) error { return outage{err} }

type outage struct{ error }

func (o outage) Unwrap() error { return o.error }

// IsOutage reports whether err wraps an Outage.
func IsOutage(err error) bool { return errors.As(err, new(outage)) }

// Busy marks an error as that of a tier which works, but has asked for less. The owner does not hold it against the tier.
func Busy(err error) error { return busy{err} }

type busy struct{ error }

func (b busy) Unwrap() error { return b.error }

// IsBusy reports whether err wraps a Busy.
func IsBusy(err error) bool { return errors.As(err, new(busy)) }

// IsFault reports whether err is a broken drive's or mount's, and not a user's mistake.
func IsFault(err error) bool {
	faults := []error{unix.EIO, unix.EROFS, unix.ENXIO, unix.ENODEV, unix.ESTALE, unix.ENOTCONN, unix.EUCLEAN, context.DeadlineExceeded}
	return slices.ContainsFunc(faults, func(fault error) bool { return errors.Is(err, fault) })
}

// A Tier finds, reads and writes parts. It is safe for concurrent use, and each call
// returns soon after its context ends, with an error that wraps the context's.
//
// The owner bounds the number of calls, and sets a tier aside for a while after errors other
// than proto.ErrNotFound and proto.ErrCorrupt. So a tier needs no more than a few quick retries,
// and one made of several servers keeps the failure of one of them to itself, as a miss.
type Tier interface {
	// Find reports, in order, which keys have all their ranks on all the shelves. Keys beyond
	// the end of found are misses. Without Query.Each, found ends before the first miss.
	// With an error, such as the context's, found has what was learnt until then.
	Find(ctx context.Context, q Query) (found []bool, err error)

	// Read fills the start of into with a part of plainBytes as it is stored, checks it, and returns its form. It needs no earlier
	// Find. The rest of into may be left in any state. It returns only when nothing can write to into any more, however long that takes.
	//
	// The error wraps proto.ErrNotFound for a part that is not there or has expired, and proto.ErrCorrupt for one that is damaged,
	// of another plain size, or longer than into. A tier that can should remove either, so that it is written afresh.
	// Only a Local tier gets less room than the plain size.
	Read(ctx context.Context, part proto.Part, plainBytes int64, into Memory) (proto.Form, error)

	// Write stores header.Form.Bytes, whose padding is zero, and works out the header's pieces
	// itself. The part appears whole or not at all, whoever else writes it at the same time.
	// Write returns only when nothing reads from any more.
	Write(ctx context.Context, header format.Header, from Memory) error

	// Close is called once the contexts of all calls have ended, though some may not have
	// returned yet. When it returns, nothing but those calls touches the arena. It is safe twice.
	Close() error
}

// A Preparer is a Tier that has to be set up again before it returns from being down.
type Preparer interface {
	Prepare(ctx context.Context, progress func()) error
}

// A Discarder is a Tier that can remove a part which has its checksums, but has turned out to be undecodable.
type Discarder interface {
	Discard(ctx context.Context, part proto.Part)
}

// A Group is a Tier made of several servers, whose number goes into the metrics.
type Group interface {
	// Members returns how many servers the tier knows, and how many of them are down. It must not block.
	Members() (known, down int)
	// Stale reports that the tier cannot learn just now who joins and leaves, or tell the others of itself. It must not block.
	Stale() bool
}

// A Capped tier keeps a cap of its own, which goes into the metrics.
type Capped interface {
	// Usage must not block.
	Usage() (usedBytes, capacityBytes, evictions int64)
}

// A Toucher is a Tier that evicts by use.
type Toucher interface {
	// Touch tells of a lookup's hits, in whichever tier they were. It takes keys over, and must not block.
	Touch(shelf proto.Shelf, keys []proto.Key)
}

// A Query asks for the keys that a lookup has missed so far. They are in the
// request's order, but need not be neighbours in it. A tier must not change or keep them.
type Query struct {
	Shelves []proto.Shelf
	Keys    []proto.Key
	// Each looks at every key, where the default stops at the first miss.
	Each bool
	// Expiring says that parts may have an expiry, so that the headers of what is found are worth reading.
	Expiring bool
}

// Memory is a part's place in the arena: its data, padded to whole pages.
type Memory struct {
	Extents []arena.Extent
	// Buffers has the memory of each extent.
	Buffers [][]byte
	// Progress is to be called, from any goroutine, as bytes move. The owner
	// cancels a call that goes without it for ten seconds. It is never nil.
	Progress func()
	// Party numbers the client that the call is for. A tier that queues calls should let the parties take turns.
	Party uint64
	// Timing, if not nil, may be set to the time that the call spent in each stage.
	Timing *proto.Timing
}

// CheckRoom refuses a form that is longer than the memory, as damage.
func (m Memory) CheckRoom(form proto.Form) error {
	var room int64
	for _, b := range m.Buffers {
		room += int64(len(b))
	}
	if form.Bytes > room {
		return fmt.Errorf("%w: it has grown to %d bytes of data, from %d at most", proto.ErrCorrupt, form.Bytes, room)
	}
	return nil
}

// Window returns size bytes from offset on.
func (m Memory) Window(offset, size int64) (window [][]byte) {
	for _, b := range m.Buffers {
		if offset >= int64(len(b)) {
			offset -= int64(len(b))
			continue
		}
		b = b[offset:min(int64(len(b)), offset+size)]
		window, offset, size = append(window, b), 0, size-int64(len(b))
		if size == 0 {
			break
		}
	}
	return window
}

// Sum returns the CRC32C of size bytes from offset on.
func (m Memory) Sum(offset, size int64) (sum uint32) {
	for _, b := range m.Window(offset, size) {
		sum = crc32c.Update(sum, b)
	}
	return sum
}
