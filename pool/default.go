package pool

import (
	"context"
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/telpher-io/telpher/device"
)

// DefaultOptions configure a default allocator. In the zero value it pools only
// the kinds of memory that TELPHER_POOL names.
type DefaultOptions struct {
	// Pooled are kinds to pool besides those.
	Pooled []device.Kind
	// Pool configures the pool of each pooled kind. Only TraceLeaks applies to
	// the other kinds.
	Pool Options
}

// A Default allocates every kind of memory on one device, for code that leaves
// the choice of pooling to its user. A kind that is not pooled behaves the
// same, but each block is the driver's own allocation and nothing is kept.
// Nothing is pooled unless someone asks, since a pool holds memory that a neighbour on the GPU may need.
type Default struct {
	pools [device.Pinned + 1]*Pool
}

var kindsByWord = map[string][]device.Kind{
	"device": {device.Local}, "managed": {device.Managed}, "pinned": {device.Pinned},
	"all": {device.Local, device.Managed, device.Pinned},
	"":    nil,
}

// NewDefault reads TELPHER_POOL, a comma list of device, managed, pinned and
// all. Any other word is an error.
func NewDefault(dev *device.Device, opts DefaultOptions) (*Default, error) {
	if dev == nil {
		return nil, invalid("an allocator needs a device")
	}
	pooled, setting := slices.Clone(opts.Pooled), os.Getenv("TELPHER_POOL")
	for word := range strings.SplitSeq(setting, ",") {
		kinds, known := kindsByWord[strings.ToLower(strings.TrimSpace(word))]
		if !known {
			return nil, invalid("TELPHER_POOL=%q: %q is none of device, managed, pinned and all", setting, word)
		}
		pooled = append(pooled, kinds...)
	}
	for _, kind := range pooled {
		if err := checkKind(kind); err != nil {
			return nil, err
		}
	}
	d := &Default{}
	for _, kind := range kindsByWord["all"] {
		var err error
		if upstream := FromDevice(dev, kind); slices.Contains(pooled, kind) {
			d.pools[kind], err = New(upstream, opts.Pool)
		} else if d.pools[kind], err = New(upstream, Options{TraceLeaks: opts.Pool.TraceLeaks}); err == nil {
			d.pools[kind].opts.BypassBytes = 0 // every size is above it
		}
		if err != nil {
			return nil, errors.Join(err, d.Close())
		}
	}
	return d, nil
}

func checkKind(kind device.Kind) error {
	if kind < device.Local || kind > device.Pinned {
		return invalid("memory kind %d", int(kind))
	}
	return nil
}

// Pool returns what serves a kind, pooled or not, for its Stats and Trim. It
// is nil for an unknown kind.
func (d *Default) Pool(kind device.Kind) *Pool {
	if d == nil || checkKind(kind) != nil {
		return nil
	}
	return d.pools[kind]
}

// Alloc is [Pool.Alloc] for a kind of memory.
func (d *Default) Alloc(ctx context.Context, kind device.Kind, size int64, queue *device.Queue) (Block, error) {
	if err := checkKind(kind); err != nil {
		return Block{}, err
	}
	return d.Pool(kind).Alloc(ctx, size, queue)
}

// Free is [Pool.Free] for a block of any kind.
func (d *Default) Free(block Block, further ...*device.Queue) error {
	return d.Pool(block.memory.Kind()).Free(block, further...)
}

// Close is [Pool.Close] for every kind.
func (d *Default) Close() error {
	return errors.Join(d.Pool(device.Local).Close(), d.Pool(device.Managed).Close(), d.Pool(device.Pinned).Close())
}
