package sim

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// The peers and the bucket stand in for packages peers and s3, whose sockets cannot be simulated.
// The owner treats them as it does those, and the lending side is the real one's: a guest's session.

func (r *run) backends() (backends []tier.Backend) {
	if r.host.peers {
		backends = append(backends, tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(_ context.Context, env tier.Env) (tier.Tier, error) {
			r.lender = env.Host
			return &peers{run: r, connections: make([]*connection, len(r.host.hosts))}, nil
		}}))
	}
	if r.host.uploads {
		backends = append(backends, tier.NewBackend(tier.Plugin{Kind: proto.S3, Open: func(ctx context.Context, env tier.Env) (tier.Tier, error) {
			b := bucket{drive.New(bucketMount+"/kv", drive.Options{FS: r.chaos, Scheduler: r.process, Threads: 4, Log: env.Log, Sharer: func() uint32 { return 1 }}), r}
			_ = b.Prepare(ctx, func() {}) // If that fails, so do its writes, until the owner has it prepared again.
			return b, nil
		}}))
	}
	return backends
}

// A bucket is a directory without a cap.
type bucket struct {
	*drive.Drive
	run *run
}

// Find ends with its context, as a request does and a system call does not.
func (b bucket) Find(ctx context.Context, q tier.Query) ([]bool, error) {
	var found []bool
	var err error
	done := make(chan struct{})
	b.run.Go(func() {
		defer close(done)
		found, err = b.Drive.Find(ctx, q)
	})
	if late := b.run.Await(ctx, done); late != nil {
		return nil, late
	}
	return found, err
}

// Number implements tier.Sharer.
func (b bucket) Number() uint32 { return uint32(1 + slices.Index(b.run.host.hosts, b.run.host)) }

// Others implements tier.Sharer.
func (b bucket) Others(context.Context, func()) (running []uint32, err error) {
	for i, h := range b.run.host.hosts {
		if h != b.run.host && h.uploads && h.run != nil {
			running = append(running, uint32(1+i))
		}
	}
	return running, nil
}

func (b bucket) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	form, err := b.Drive.Read(ctx, part, plainBytes, into)
	if errors.Is(err, proto.ErrCorrupt) {
		b.Discard(ctx, part)
	}
	return form, err
}

func (b bucket) Discard(_ context.Context, part proto.Part) {
	_ = b.Remove(part, 0) // Failing that, the next reader tries.
}

// peers asks the other hosts in turn. Unlike the real tier it lets one's failure pass for the whole tier's, which tries the owner harder.
type peers struct {
	run         *run
	connections []*connection
	closed      bool
}

// others returns a connection to each other host that serves.
func (p *peers) others() (reached []*connection) {
	for i, h := range p.run.host.hosts {
		if h == p.run.host || h.run == nil || p.run.dead || p.closed {
			continue
		}
		if c := p.connections[i]; c == nil || c.closed {
			p.connections[i] = h.run.connect(p.run.process, h.run.owner.ConnectGuest(), &h.network)
		}
		reached = append(reached, p.connections[i])
	}
	return reached
}

func (p *peers) Find(ctx context.Context, q tier.Query) (found []bool, err error) {
	found = make([]bool, len(q.Keys))
	for _, c := range p.others() {
		answer, failure := call(ctx, c, func() (proto.Answer, error) {
			return c.end.Lookup(context.Background(), proto.Query{Shelves: q.Shelves, Keys: q.Keys, Each: true, Peek: true})
		})
		for i, t := range answer.Tiers {
			found[i] = found[i] || t != proto.NoTier
		}
		err = cmp.Or(err, failure)
	}
	if miss := slices.Index(found, false); miss >= 0 && !q.Each {
		found = found[:miss]
	}
	return found, err
}

func (p *peers) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	for _, c := range p.others() {
		if it := c.do(ctx, job{parts: []proto.Request{{Part: part, Bytes: plainBytes}}, into: &into})[0]; it.err == nil {
			return it.form, nil
		}
	}
	return proto.Form{}, cmp.Or(context.Cause(ctx), proto.ErrNotFound)
}

func (p *peers) Write(context.Context, format.Header, tier.Memory) error { return tier.ErrReadOnly }

func (p *peers) Close() error {
	p.closed = true
	for _, c := range p.connections {
		if c != nil {
			c.hangUp()
		}
	}
	return nil
}
