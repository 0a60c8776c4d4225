package arena

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/hostmem"
)

// Successor makes an arena of size bytes that has as many of a's segments as it can, each in its place, and none
// that is busy. shared says which of a's those are. From then on it is the successor that counts against the memory limit.
func (a *Arena) Successor(size int64, busy []int) (next *Arena, shared []bool, err error) {
	nodes := allowedNodes()
	geometry := cut(size, a.SegmentBytes, nodes)
	if size > a.SegmentBytes*MaxSegments {
		geometry = NewGeometry(size, nodes)
	}
	shared = make([]bool, len(a.segments))
	for i := range min(len(shared), len(geometry.Nodes)) {
		if shared[i] = geometry.Segment(i) == a.Segment(i) && geometry.SegmentBytes == a.SegmentBytes && !slices.Contains(busy, i); shared[i] {
			geometry.Nodes[i] = a.Nodes[i]
		}
	}
	if a.segments[0].file == nil {
		next = OnHeapIn(size, geometry.SegmentBytes)
		for i, is := range shared {
			if is {
				next.segments[i].data = a.segments[i].data
			}
		}
		return next, shared, nil
	}
	hostmem.Give(a.taken)
	a.taken = 0
	next, err = create(geometry, len(nodes) > 1, func(i int, size int64) (*os.File, error) {
		if i >= len(shared) || !shared[i] {
			return newSegment(i, size)
		}
		fd, err := unix.FcntlInt(a.segments[i].file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if err != nil {
			return nil, err
		}
		return os.NewFile(uintptr(fd), a.segments[i].file.Name()), nil
	})
	return next, shared, err
}
