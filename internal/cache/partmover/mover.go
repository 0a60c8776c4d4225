// Package partmover moves the cache's parts between an engine's pages and pinned memory.
// It encodes them on the way out, and decodes them on the way in, layer by layer if asked.
//
// docs/internals/architecture.md has the design. Every driver runs the same pipeline over
// the same tables of tasks, and only the kernels differ.
package partmover

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// Options configure a Mover. The zero value works.
type Options struct {
	// Timing measures Result.Kernels and Result.DMA, at a small cost.
	Timing bool
}

// A Mover runs stores and loads at once. It is safe for concurrent use.
type Mover struct {
	resources *resources
	stores    *storer
	loads     *loader
	closing   sync.Once
}

// New starts a mover on dev, with all the memory and kernels that it will ever need.
func New(dev *device.Device, opts Options) (*Mover, error) {
	return newTuned(dev, opts, tuningFor(dev), hostKernels)
}

func newTuned(dev *device.Device, opts Options, tune tuning, onHost map[string]device.HostKernel) (*Mover, error) {
	r := &resources{device: dev, tuning: tune, timing: opts.Timing}
	r.loadKernels(onHost)
	m := &Mover{resources: r, stores: newStorer(r), loads: newLoader(r)}
	if r.err != nil {
		return nil, errors.Join(fmt.Errorf("start the mover: %w", r.err), r.release())
	}
	m.stores.start(m.stores)
	m.loads.start(m.loads)
	return m, nil
}

// Store starts copying parts to their Host memory, which has room for their plain bytes.
// What has not started when ctx ends is skipped, when its turn comes, with context.Cause(ctx).
func (m *Mover) Store(ctx context.Context, parts ...Part) {
	m.stores.submit(ctx, nil, parts, m.stores.prepare)
}

// Load is Store's opposite. It reports to progress how much of each part is queued on the device.
// If that is by layer, their first layers go first, and they overtake loads that are not as far as their turn allows.
func (m *Mover) Load(ctx context.Context, progress *Progress, parts ...Part) {
	m.loads.submit(ctx, progress, parts, m.loads.prepare)
}

// Close finishes the submitted parts and releases the mover's memory.
func (m *Mover) Close() (err error) {
	m.closing.Do(func() {
		m.stores.close()
		m.loads.close()
		err = m.resources.release()
	})
	return err
}
