package transfertest

import (
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// A Source is the agent's method that makes a region.
type Source string

// The sources.
const (
	RegisterBytes Source = "heap"
	RegisterFile  Source = "file"
	Register      Source = "own"
	Alloc         Source = "alloc"
	AllocOn       Source = "alloc-on"
)

// Memory is a kind of region. Driver and Kind are for Register and AllocOn.
type Memory struct {
	Source Source
	Driver string
	Kind   device.Kind
}

// The kinds that need no device.
var (
	Heap   = Memory{Source: RegisterBytes}
	Shared = Memory{Source: Alloc}
	File   = Memory{Source: RegisterFile}
)

// Device is a device's own memory, which the caller has allocated.
func Device(driver string) Memory { return Memory{Register, driver, device.Local} }

// OnHost reports whether the bytes are in the host's memory, and stay there.
func (m Memory) OnHost() bool {
	return m != File && (m.Driver == "" || m.Driver == "host" || m.Kind == device.Pinned)
}

func (m Memory) String() string {
	if m.Driver == "" {
		return string(m.Source)
	}
	return string(m.Source) + "-" + m.Driver + "-" + m.Kind.String()
}

func (m Memory) need(t testing.TB) {
	t.Helper()
	if m.Driver != "" {
		_, err := openQueue(m.Driver)
		testutil.Need(t, m.Driver, err)
	}
}

// queues keeps each driver's device open, since a GPU's context takes most of a second to make.
var queues = struct {
	sync.Mutex
	byDriver map[string]*device.Queue
}{byDriver: map[string]*device.Queue{}}

func openQueue(driver string) (*device.Queue, error) {
	queues.Lock()
	defer queues.Unlock()
	if queue := queues.byDriver[driver]; queue != nil {
		return queue, nil
	}
	dev, err := device.Open(driver)
	if err != nil {
		return nil, err
	}
	queue, err := dev.NewQueue(device.QueueOptions{})
	if err != nil {
		return nil, errors.Join(err, dev.Close())
	}
	queues.byDriver[driver] = queue
	return queue, nil
}

func closeDevices() {
	for _, queue := range queues.byDriver {
		queue.Device().Close()
	}
}

// A block is memory with a way to its bytes that bypasses package transfer.
// Unless AllocOn made it on a device, that way outlives the region, and so shows late writes.
type block struct {
	region *transfer.Region
	// register is nil for memory that the agent allocated.
	register func() (*transfer.Region, error)
	free     func() error

	bytes  []byte
	file   *os.File
	memory device.Memory
	queue  *device.Queue
	// copied is what read last returned.
	copied []byte
}

func newBlock(ctx context.Context, agent *transfer.Agent, m Memory, size int64, access transfer.Access) (b *block, err error) {
	b = &block{free: func() error { return nil }}
	if m.Driver != "" {
		if b.queue, err = openQueue(m.Driver); err != nil {
			return nil, err
		}
	}
	switch m.Source {
	case RegisterBytes:
		b.bytes = make([]byte, size)
		b.register = func() (*transfer.Region, error) { return agent.RegisterBytes(b.bytes, access) }
	case RegisterFile:
		if b.file, err = os.CreateTemp("", "transfertest"); err == nil {
			b.free, err = b.file.Close, errors.Join(os.Remove(b.file.Name()), b.file.Truncate(size))
		}
		b.register = func() (*transfer.Region, error) { return agent.RegisterFile(b.file, access) }
	case Register:
		b.memory, err = b.queue.Device().Alloc(m.Kind, size)
		b.free, b.register = b.memory.Free, func() (*transfer.Region, error) { return agent.Register(b.memory, access) }
	case Alloc:
		if b.region, err = agent.Alloc(ctx, size, access); err == nil {
			err = b.mapAgain(b.region.Bytes())
		}
	case AllocOn:
		if b.region, err = agent.AllocOn(ctx, b.queue.Device(), m.Kind, size, access); err == nil {
			b.memory = b.region.Memory()
		}
	}
	if err == nil && b.register != nil {
		b.region, err = b.register()
	}
	return b, err
}

// mapAgain maps the pages of a shared mapping a second time.
func (b *block) mapAgain(shared []byte) error {
	size := uintptr(len(shared))
	again, err := unix.MremapPtr(unsafe.Pointer(&shared[0]), 0, nil, size, unix.MREMAP_MAYMOVE)
	if err == nil {
		b.bytes, b.free = unsafe.Slice((*byte)(again), size), func() error { return unix.MunmapPtr(again, size) }
	}
	return err
}

// read returns bytes that are valid until the next read or write.
func (b *block) read(ctx context.Context, offset, size int64) ([]byte, error) {
	if b.bytes != nil {
		return b.bytes[offset:][:size], nil
	}
	b.copied = slices.Grow(b.copied[:0], int(size))
	data := b.copied[:size]
	if b.file != nil {
		_, err := b.file.ReadAt(data, offset)
		return data, err
	}
	part, err := b.memory.Slice(offset, size)
	if err != nil {
		return nil, err
	}
	return data, b.queue.Read(ctx, data, part)
}

func (b *block) write(ctx context.Context, offset int64, data []byte) error {
	if b.bytes != nil {
		copy(b.bytes[offset:][:len(data)], data)
		return nil
	}
	if b.file != nil {
		_, err := b.file.WriteAt(data, offset)
		return err
	}
	part, err := b.memory.Slice(offset, int64(len(data)))
	if err != nil {
		return err
	}
	return b.queue.Write(ctx, part, data)
}

const (
	maxPatternBytes = 9 << 20
	maxSeed         = 1 << 16
	// marker is in no pattern but its own, so any sight of it can be traced.
	marker = 0xEE
	// markerSeed is the seed of the pattern that is all marker.
	markerSeed = -1
)

var patterns = sync.OnceValues(func() (random, markers []byte) {
	random, markers = make([]byte, maxSeed+maxPatternBytes), make([]byte, maxPatternBytes)
	// A period that is prime, and longer than any offset between two seeds, keeps misplaced bytes from matching.
	period, source := random[:131101], rand.New(rand.NewPCG(1, 2))
	for i := range period {
		period[i] = byte(source.IntN(marker))
	}
	markers[0] = marker
	for n := len(period); n < len(random); n *= 2 {
		copy(random[n:], random[:n])
	}
	for n := 1; n < len(markers); n *= 2 {
		copy(markers[n:], markers[:n])
	}
	return random, markers
})

// pattern returns bytes that are the same in every process, and must not be changed.
func pattern(seed int, size int64) []byte {
	random, markers := patterns()
	if seed == markerSeed {
		return markers[:size]
	}
	return random[seed%maxSeed:][:size]
}
