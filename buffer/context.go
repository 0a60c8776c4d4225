package buffer

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/buffer/internal/ranges"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/pool"
)

// ContextOptions configure a context. The zero value works.
type ContextOptions struct {
	// Memory configures each device's allocator.
	Memory pool.DefaultOptions
}

// Stats count the bytes that moved because they were stale where they were
// needed, and not those that a read, write, copy or map asked for.
type Stats struct {
	MigratedBytes int64
	DirectBytes   int64 // the part that went from device to device in one copy
}

// A Context is a set of devices that share buffers.
type Context struct {
	members []member

	migratedBytes, directBytes atomic.Int64
	tickets                    atomic.Uint64 // numbers the operations, in the order of the calls

	// mu orders the calls. It is never held while waiting, or in a driver.
	mu       sync.Mutex
	closed   bool
	queues   map[*Queue]struct{}
	stores   map[*storage]struct{}
	borrowed ranges.Map[bool] // the addresses of aliased and imported memory
	failure  error            // the first of freeing a buffer in the background

	freeing sync.Map       // a channel for each free in the background, which closes with it
	alive   sync.WaitGroup // queues and storages
	closing sync.Once
}

type member struct {
	device    *device.Device
	driver    string
	can       gpu.Capabilities
	allocator *pool.Default
}

var errNoContext = invalid("a context that NewContext did not make")

// NewContext makes a context of the devices, which must stay open until it is closed.
// Otherwise whatever needs a closed device's memory fails with [device.ErrClosed], and the bytes of its mappings are gone.
func NewContext(devices []*device.Device, opts ContextOptions) (*Context, error) {
	if len(devices) == 0 {
		return nil, invalid("a context needs a device")
	}
	c := &Context{queues: map[*Queue]struct{}{}, stores: map[*storage]struct{}{}}
	for i, dev := range devices {
		allocator, err := pool.NewDefault(dev, opts.Memory)
		if err != nil {
			return nil, errors.Join(err, c.Close())
		}
		c.members = append(c.members, member{dev, dev.Info().Driver, (*gpu.Device)(dev).Can(), allocator})
		if slices.Index(devices, dev) != i {
			return nil, errors.Join(invalid("device %s is given twice", dev.Info().Name), c.Close())
		}
	}
	return c, nil
}

func (c *Context) made() bool { return c != nil && len(c.members) > 0 }

// Devices returns the context's devices, in the order they were given.
func (c *Context) Devices() (devices []*device.Device) {
	if c.made() {
		for _, m := range c.members {
			devices = append(devices, m.device)
		}
	}
	return devices
}

func (c *Context) indexOf(dev *device.Device) (int, error) {
	if dev == nil {
		return 0, invalid("no device")
	}
	i := slices.Index(c.Devices(), dev)
	if i < 0 {
		return 0, detail(ErrForeign, "device %s", dev.Info().Name)
	}
	return i, nil
}

// Stats returns the context's counters.
func (c *Context) Stats() Stats {
	if !c.made() {
		return Stats{}
	}
	direct := c.directBytes.Load() // first, so that it is never the larger
	return Stats{MigratedBytes: c.migratedBytes.Load(), DirectBytes: direct}
}

// inBackground is for freeing memory, which a GPU does only after all running kernels.
func (c *Context) inBackground(free func() error) {
	done := make(chan struct{})
	c.freeing.Store(done, nil)
	c.alive.Go(func() {
		err := free()
		c.freeing.Delete(done)
		close(done)
		c.mu.Lock()
		defer c.mu.Unlock()
		c.failure = firstOf(c.failure, err)
	})
}

// alloc takes memory that nothing is using. Before it gives up it waits for the
// frees in the background, so those must not call it.
func (c *Context) alloc(member int, kind device.Kind, size int64) (pool.Block, error) {
	allocator := c.members[member].allocator
	block, err := allocator.Alloc(context.Background(), kind, size, nil)
	if !errors.Is(err, device.ErrOutOfMemory) {
		return block, err
	}
	for done := range c.freeing.Range {
		<-done.(chan struct{})
	}
	return allocator.Alloc(context.Background(), kind, size, nil)
}

// Close waits for the queues, then frees every buffer. Changes to mappings that
// are still open are dropped. The devices stay open.
func (c *Context) Close() (err error) {
	if !c.made() {
		return nil
	}
	c.closing.Do(func() {
		c.mu.Lock()
		c.closed = true
		queues := slices.Collect(maps.Keys(c.queues))
		c.mu.Unlock()
		for _, q := range queues {
			err = errors.Join(err, q.Close())
		}
		c.mu.Lock()
		for s := range c.stores {
			s.freeInBackground()
		}
		c.mu.Unlock()
		c.alive.Wait()
		err = errors.Join(err, c.failure)
		for _, m := range c.members {
			err = errors.Join(err, m.allocator.Close())
		}
	})
	return err
}
