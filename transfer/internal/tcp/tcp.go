// Package tcp moves bytes over a connection's streams. docs/reference/protocols.md has the frames.
//
// One rule keeps a stalled peer harmless: a frame may wait for the socket for only a moment while it
// holds registered memory or a stage. After that it lets go of both and carries on from a private copy.
// So cancelling, deregistering and waiting for a stage never depend on a peer, and no frame is cut short.
package tcp

import (
	"context"
	"sync"

	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// Transport is an agent's TCP path.
type Transport struct {
	env transport.Env
	tuning
	readers sync.WaitGroup
}

// New returns the transport. It takes nothing until it is used.
func New(env transport.Env) *Transport {
	env.Streams = min(max(env.Streams, 1), control.MaxStreams)
	env.GPUStreams = min(max(env.GPUStreams, env.Streams), control.MaxStreams)
	return &Transport{env: env, tuning: defaultTuning()}
}

// Name implements transport.Transport.
func (*Transport) Name() string { return transport.TCP }

// ChecksEveryOperation implements transport.Checked.
func (*Transport) ChecksEveryOperation() {}

// Grant refuses, since the target checks every operation instead.
func (*Transport) Grant(context.Context, transport.Peer, *memory.Area) (transport.Grant, error) {
	return nil, fault.Invalidf("TCP takes no grants")
}

// Link implements transport.Transport.
func (t *Transport) Link(peer transport.Peer) transport.Link {
	l := &link{transport: t, peer: peer, mu: eagerMutex{spin: t.lockSpin}, streams: make([]*initiatorStream, t.env.GPUStreams)}
	l.life, l.end = context.WithCancel(peer.Life())
	return l
}

// Close implements transport.Transport.
func (t *Transport) Close() error {
	t.readers.Wait()
	return nil
}

type remote struct {
	id       uint64
	onDevice bool
}

func (*remote) Mapped() *memory.Area { return nil }
func (*remote) Close()               {}

func (*link) Attach(_ context.Context, area memory.Description, _ []byte) (transport.Remote, error) {
	return &remote{area.ID, area.OnDevice()}, nil
}

func (*link) Carries(*memory.Area, transport.Remote) error { return nil }

func (l *link) Atomic(ctx context.Context, to transport.Remote, offset int64, op memory.Atomic, done func(uint64, error)) {
	word := &transport.List{Remotes: []transport.Remote{to}, Pieces: []transport.Piece{{RemoteOffset: offset, Size: wordBytes}}, Bytes: wordBytes}
	r := &request{ctx: ctx, op: opAdd, list: word, atomic: op}
	if op.Swap {
		r.op = opSwap
	}
	r.done = func(err error) { done(r.old, err) }
	l.submit(r)
}

// A plan needs no preparing: its frames are cut as the streams take them.
type plan struct {
	link   *link
	list   *transport.List
	staged bool
	onGPU  bool
}

func (l *link) Plan(list *transport.List, _ bool) (transport.Plan, error) {
	p := &plan{link: l, list: list}
	for _, area := range list.Locals {
		p.staged, p.onGPU = p.staged || area.Bytes == nil, p.onGPU || area.OnDevice()
	}
	for _, area := range list.Remotes {
		p.onGPU = p.onGPU || area.(*remote).onDevice
	}
	return p, nil
}

func (p *plan) Start(ctx context.Context, direction transport.Direction, done func(error)) {
	r := &request{ctx: ctx, op: opGet, list: p.list, onGPU: p.onGPU, done: done}
	if direction == transport.Put {
		r.op, r.gathers = opPut, p.staged
	}
	p.link.submit(r)
}

func (*plan) Close() {}
