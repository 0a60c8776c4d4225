package client

import (
	"context"
	"log/slog"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/gpu/mover"
)

// A Port is a client's way to one device. All layouts on the device share it, and so its scratch memory.
type Port struct {
	client *Client
	device *device.Device
	mover  *mover.Mover
	// users is guarded by the client's mutex.
	users int
}

// Attach returns the port of a device, and starts page-locking the arena for it.
// Each call needs a Detach, unless the client is closed first.
func (c *Client) Attach(dev *device.Device) (*Port, error) {
	if port, err := c.join(dev, nil); port != nil || err != nil {
		return port, err
	}
	// Loading kernels may wait for the GPU, so it is done outside the mutex.
	m, err := mover.New(dev, mover.Options{Timing: c.config.Log.Enabled(c.life, slog.LevelDebug)})
	if err != nil {
		return nil, err
	}
	port, err := c.join(dev, m)
	if port == nil || port.mover != m {
		m.Close()
	}
	return port, err
}

// join adds a user to the port of a device, making the port if there is a mover for it.
func (c *Client) join(dev *device.Device, m *mover.Mover) (*Port, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closing {
		return nil, proto.ErrClosed
	}
	port := c.ports[dev]
	if port == nil && m != nil {
		port = &Port{client: c, device: dev, mover: m}
		c.ports[dev] = port
		if c.link != nil {
			c.link.pinsFor(port)
		}
	}
	if port != nil {
		port.users++
	}
	return port, nil
}

// Detach cancels the jobs that were started for a user, waits for them, and gives the user's share of the port up.
func (p *Port) Detach(user any) error {
	c := p.client
	jobs := c.runningJobs(func(job *Job) bool { return job.spec.User == user })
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

// WaitReady waits until the whole arena is page-locked for the port's device.
func (p *Port) WaitReady(ctx context.Context) error {
	l, pins, err := p.acquire()
	if err != nil {
		return err
	}
	defer l.users.Done()
	for segment := range l.Arena().Nodes {
		if _, err := pins.segment(ctx, segment); err != nil {
			return err
		}
	}
	return nil
}

func (p *Port) acquire() (*link, *pins, error) {
	c := p.client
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

// pinsFor is called with the client's mutex held.
func (l *link) pinsFor(port *Port) *pins {
	if l.pins[port] == nil {
		l.pins[port] = startPins(l.life, l.Arena(), port.device)
	}
	return l.pins[port]
}
