package mapped

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/memfd"
	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// shm maps the memfd behind memory that an agent on this host allocated.
type shm struct {
	base
	desk desk
}

func (*shm) Name() string                         { return transport.Shm }
func (s *shm) Link(transport.Peer) transport.Link { return link{s} }
func (s *shm) Close() error                       { return s.desk.close() }

func (s *shm) Grant(_ context.Context, _ transport.Peer, area *memory.Area) (transport.Grant, error) {
	if area.Shared == nil {
		return nil, fault.Errorf(fault.ErrNoPath, "the region is not host memory that its agent allocated")
	}
	file, err := descriptorFor(area)
	if err != nil {
		return nil, fault.Errorf(fault.ErrNoPath, "no descriptor for the region: %v", err)
	}
	nofork.Mark(file)
	// No mapping can be written and not read.
	return s.desk.deposit(parcel{file: file, excessive: area.Access&memory.Read == 0})
}

// descriptorFor returns a new descriptor that gives no right to write unless the area does.
func descriptorFor(area *memory.Area) (*os.File, error) {
	if area.Access&memory.Write == 0 {
		return os.Open(fmt.Sprintf("/proc/self/fd/%d", area.Shared.Fd()))
	}
	fd, err := unix.FcntlInt(area.Shared.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), area.Shared.Name()), nil
}

func (*shm) Attach(ctx context.Context, area memory.Description, ticket []byte) (transport.Remote, error) {
	got, giveBack, err := collect(ctx, ticket)
	if err != nil {
		return nil, err
	}
	if got.file == nil {
		giveBack()
		return nil, fault.Errorf(fault.ErrNoPath, "the region's descriptor did not arrive: raise the limit on open files (ulimit -n)")
	}
	defer got.file.Close()
	b, err := memfd.Map(got.file, area.Size, area.Access&memory.Write != 0)
	if err != nil {
		giveBack()
		return nil, fault.Errorf(fault.ErrNoPath, "mapping the peer's region: %v", err)
	}
	return &remote{area: memory.NewArea(area, memory.Backing{Bytes: b}), unmap: func() {
		_ = unix.Munmap(b) // fails only for a range that is not mapped
		giveBack()
	}}, nil
}
