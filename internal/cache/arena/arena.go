// Package arena is the RAM tier's memory: sealed memfd segments that the owner
// and its clients all map, and the allocator of extents within them.
package arena

import (
	"context"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/internal/sys/memfd"
)

// PageBytes is the unit in which the arena is handed out.
const PageBytes = 4096

// RoundUp returns size in whole pages.
func RoundUp(size int64) int64 { return (size + PageBytes - 1) &^ (PageBytes - 1) }

// MaxSegments keeps an arena's descriptors within one socket message.
const MaxSegments = 250

const (
	// A new arena has no more than usualSegments, so that its successor can have more of the same size.
	usualSegments = 128
	// A segment is faulted in as a whole before its first use, so small ones start sooner.
	minSegmentBytes = 256 << 20
	// Faulting in holds the process's mmap lock, which other threads need too.
	warmStepBytes   = 16 << 20
	warmThreads     = 4
	creatorPoll     = 2 * time.Millisecond
	creatorPatience = 2 * time.Second
)

// An Extent is a range of the arena. It never crosses a segment's end.
type Extent struct{ Offset, Size int64 }

// Geometry is how an arena is cut into segments. Only the last may be shorter than SegmentBytes.
type Geometry struct {
	Bytes, SegmentBytes int64
	// Nodes has the NUMA node of each segment.
	Nodes []int
}

// NewGeometry cuts size bytes into segments that take the nodes in turn.
func NewGeometry(size int64, nodes []int) Geometry {
	segmentBytes := int64(minSegmentBytes)
	for size > segmentBytes*usualSegments {
		segmentBytes *= 2
	}
	return cut(size, segmentBytes, nodes)
}

func cut(size, segmentBytes int64, nodes []int) Geometry {
	g := Geometry{Bytes: size, SegmentBytes: segmentBytes}
	for i := 0; int64(i)*g.SegmentBytes < size; i++ {
		g.Nodes = append(g.Nodes, nodes[i%len(nodes)])
	}
	return g
}

// Segment returns the whole of segment i.
func (g Geometry) Segment(i int) Extent {
	offset := int64(i) * g.SegmentBytes
	return Extent{offset, min(g.SegmentBytes, g.Bytes-offset)}
}

// Locate returns the segment of an extent and its offset there.
func (g Geometry) Locate(e Extent) (segment int, offset int64) {
	return int(e.Offset / g.SegmentBytes), e.Offset % g.SegmentBytes
}

// Contains reports whether an extent lies within one segment.
func (g Geometry) Contains(e Extent) bool {
	if e.Offset < 0 || e.Offset >= g.Bytes || e.Size < 1 {
		return false
	}
	segment, offset := g.Locate(e)
	return e.Size <= g.Segment(segment).Size-offset
}

// An Arena is this process's mapping of the segments. It stays mapped until
// its creator and everyone who called Retain have called Release.
type Arena struct {
	Geometry
	segments   []segment
	references atomic.Int64
	// taken is what counts against this process's memory limit: all of an arena that it has created.
	taken int64
	// leads says that this process does not wait for another to take the pages from the system.
	leads atomic.Bool
}

type segment struct {
	file *os.File
	data []byte
	// warming guards warm.
	warming sync.Mutex
	warm    bool
}

// Create makes a new arena of size bytes, spread over this process's NUMA nodes.
// Its memory is not taken from the system until it is used or warmed.
func Create(size int64) (*Arena, error) {
	nodes := allowedNodes()
	return create(NewGeometry(size, nodes), len(nodes) > 1, newSegment)
}

func newSegment(_ int, size int64) (*os.File, error) { return memfd.Create("telpher-arena", size) }

func create(geometry Geometry, spread bool, segment func(i int, size int64) (*os.File, error)) (*Arena, error) {
	size := geometry.Bytes
	var files []*os.File
	for i := range geometry.Nodes {
		file, err := segment(i, geometry.Segment(i).Size)
		if err != nil {
			closeAll(files)
			return nil, fmt.Errorf("creating an arena segment: %w", err)
		}
		files = append(files, file)
	}
	a, err := Open(geometry, files)
	if err != nil {
		return nil, err
	}
	if err := hostmem.Take(size); err != nil {
		a.Release()
		return nil, fmt.Errorf("creating the arena: %w", err)
	}
	a.taken = size
	a.leads.Store(true)
	if spread {
		for i, node := range geometry.Nodes {
			preferNode(a.segments[i].data, node)
		}
	}
	return a, nil
}

// OnHeap returns an arena of one segment that no other process can map, for a simulation.
func OnHeap(size int64) *Arena { return OnHeapIn(size, size) }

// OnHeapIn is OnHeap with segments of a given size.
func OnHeapIn(size, segmentBytes int64) *Arena {
	a := &Arena{Geometry: cut(size, segmentBytes, []int{0})}
	a.segments = make([]segment, len(a.Nodes))
	for i := range a.segments {
		a.segments[i].data = make([]byte, a.Segment(i).Size)
	}
	a.references.Store(1)
	return a
}

// Open maps the segments of an arena. It takes the files over, also when it fails.
func Open(geometry Geometry, files []*os.File) (*Arena, error) {
	if len(files) != len(geometry.Nodes) {
		closeAll(files)
		return nil, fmt.Errorf("got %d descriptors for %d arena segments: raise the limit on open files (ulimit -n)", len(files), len(geometry.Nodes))
	}
	a := &Arena{Geometry: geometry, segments: make([]segment, len(files))}
	a.references.Store(1)
	for i, file := range files {
		a.segments[i].file = file
	}
	for i, file := range files {
		data, err := memfd.Map(file, geometry.Segment(i).Size, true)
		if err != nil {
			a.Release()
			return nil, fmt.Errorf("mapping arena segment %d: %w", i, err)
		}
		a.segments[i].data = data
		// Only advice: no cache contents in core dumps or forked children.
		for _, advice := range []int{unix.MADV_DONTDUMP, unix.MADV_DONTFORK} {
			_ = unix.Madvise(data, advice)
		}
	}
	return a, nil
}

func closeAll(files []*os.File) {
	for _, file := range files {
		file.Close()
	}
}

// Retain keeps the arena mapped until a matching Release.
func (a *Arena) Retain() { a.references.Add(1) }

// Release gives up one reference. The last one unmaps the arena.
func (a *Arena) Release() {
	if a.references.Add(-1) > 0 {
		return
	}
	for i := range a.segments {
		if s := &a.segments[i]; s.data != nil && s.file != nil {
			_ = unix.Munmap(s.data) // Fails only for a range that is not mapped.
		}
		a.segments[i].file.Close()
	}
	hostmem.Give(a.taken)
}

// Descriptors returns the segments' file descriptors, which stay the arena's.
func (a *Arena) Descriptors() []int {
	fds := make([]int, len(a.segments))
	for i := range a.segments {
		fds[i] = int(a.segments[i].file.Fd())
	}
	return fds
}

// Slice returns the memory of an extent.
func (a *Arena) Slice(e Extent) []byte {
	i, offset := a.Locate(e)
	return a.segments[i].data[offset : offset+e.Size]
}

// Slices returns the memory of several extents.
func (a *Arena) Slices(extents []Extent) [][]byte {
	slices := make([][]byte, len(extents))
	for i, e := range extents {
		slices[i] = a.Slice(e)
	}
	return slices
}

// Warm faults segment i in, so that no copy pays for page faults. If ctx ends first, the next call does the rest.
// It changes no byte, and is safe beside any use.
func (a *Arena) Warm(ctx context.Context, i int) {
	s := &a.segments[i]
	s.warming.Lock()
	defer s.warming.Unlock()
	if s.warm {
		return
	}
	a.awaitCreator(ctx, s)
	var threads errgroup.Group
	threads.SetLimit(warmThreads)
	for at := 0; at < len(s.data) && ctx.Err() == nil; at += warmStepBytes {
		threads.Go(func() error {
			return unix.Madvise(s.data[at:min(at+warmStepBytes, len(s.data))], unix.MADV_POPULATE_WRITE)
		})
	}
	_ = threads.Wait() // Where this fails, pages are faulted in on first use instead.
	s.warm = ctx.Err() == nil
}

// WarmAll warms each segment in turn.
func (a *Arena) WarmAll(ctx context.Context) {
	for i := range a.segments {
		if a.segments[i].file != nil {
			a.Warm(ctx, i)
		}
	}
}

// awaitCreator waits until a segment has all its pages, or the arena has stopped getting any. A page counts against
// the cgroup that touches it first, so a client that ran ahead of its server would be killed for the server's memory.
func (a *Arena) awaitCreator(ctx context.Context, s *segment) {
	present := func() (total int64) {
		for i := range a.segments {
			total += a.segments[i].presentBytes()
		}
		return total
	}
	seen, seenAt := present(), time.Now()
	for !a.leads.Load() && ctx.Err() == nil && s.presentBytes() < int64(len(s.data)) {
		time.Sleep(creatorPoll)
		if time.Since(seenAt) > creatorPatience {
			now := present()
			if now == seen {
				a.leads.Store(true)
			}
			seen, seenAt = now, time.Now()
		}
	}
}

func (s *segment) presentBytes() int64 {
	var stat unix.Stat_t
	_ = unix.Fstat(int(s.file.Fd()), &stat) // Fails only for a closed file.
	return stat.Blocks * 512
}
