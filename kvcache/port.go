package kvcache

import (
	"context"
	"log/slog"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/partmover"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A port is a cache's way to one device. All layouts on the device share it, and so its scratch memory.
type port struct {
	cache  *Cache
	device *device.Device
	mover  *partmover.Mover
	// users is guarded by the cache's mutex.
	users int
}

// attach returns the port of a device, and starts page-locking the arena for it.
// Each call needs a detach, unless the cache is closed first.
func (c *Cache) attach(dev *device.Device) (*port, error) {
	if p, err := c.join(dev, nil); p != nil || err != nil {
		return p, err
	}
	// Loading kernels may wait for the GPU, so it is done outside the mutex.
	m, err := partmover.New(dev, partmover.Options{Timing: c.log.Enabled(c.life, slog.LevelDebug)})
	if err != nil {
		return nil, err
	}
	p, err := c.join(dev, m)
	if p == nil || p.mover != m {
		m.Close()
	}
	return p, err
}

// join adds a user to the port of a device, making the port if there is a mover for it.
func (c *Cache) join(dev *device.Device, m *partmover.Mover) (*port, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return nil, proto.ErrClosed
	}
	p := c.ports[dev]
	if p == nil && m != nil {
		p = &port{cache: c, device: dev, mover: m}
		c.ports[dev] = p
		if c.link != nil {
			c.link.pinsFor(p)
		}
	}
	if p != nil {
		p.users++
	}
	return p, nil
}

// detach cancels a worker's jobs, waits for them, and gives its share of the port up.
func (p *port) detach(w *Worker) error {
	c := p.cache
	jobs := c.runningJobs(func(job *Job) bool { return job.worker == w })
	for _, job := range jobs {
		job.cancel(proto.ErrClosed)
	}
	for _, job := range jobs {
		<-job.done
	}

	c.mu.Lock()
	if p.users--; p.users > 0 || c.ports[p.device] != p {
		c.mu.Unlock()
		return nil
	}
	delete(c.ports, p.device)
	l, _ := c.acquireLocked()
	var unwanted *pins
	if l != nil {
		defer l.users.Done()
		unwanted = l.pins[p]
		delete(l.pins, p)
	}
	c.mu.Unlock()
	if unwanted != nil {
		unwanted.close()
	}
	return p.mover.Close()
}

// waitReady waits until the whole arena is page-locked for the port's device.
func (p *port) waitReady(ctx context.Context) error {
	l, pins, err := p.acquire()
	if err != nil {
		return err
	}
	defer l.users.Done()
	return pins.awaitAll(ctx)
}

func (p *port) acquire() (*link, *pins, error) {
	c := p.cache
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.ports[p.device] != p {
		return nil, nil, proto.ErrClosed
	}
	l, err := c.acquireLocked()
	if err != nil {
		return nil, nil, err
	}
	return l, l.pinsFor(p), nil
}

// pinsFor is called with the cache's mutex held.
func (l *link) pinsFor(p *port) *pins {
	if l.pins[p] == nil {
		l.pins[p] = startPins(l.life, l.Arena(), p.device)
	}
	return l.pins[p]
}
