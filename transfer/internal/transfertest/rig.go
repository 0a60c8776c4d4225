package transfertest

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

const (
	// brief is a deadline that is meant to pass.
	brief = 150 * time.Millisecond
	// shortSilence is an Options.Silence that is meant to pass, but not while a busy machine keeps a live peer waiting.
	shortSilence = 3 * time.Second
	secret       = "the secret of the suite"
)

var quietly transfer.PostOptions

// A rig is an initiator in this process, with an endpoint to a target.
type rig struct {
	*testing.T
	setup       Setup
	ctx         context.Context
	here, there *node
	agent       *transfer.Agent
	endpoint    *transfer.Endpoint
}

func newRig(t *testing.T, setup Setup) *rig {
	setup.Memory.need(t)
	ctx, cancel := context.WithTimeout(context.Background(), 3*patience)
	t.Cleanup(cancel)
	r := &rig{T: t, setup: setup, ctx: ctx}
	// The target ends last, so that an initiator which is stuck fails its own Close.
	if setup.Peer != SameAgent {
		r.there = r.newNode(setup.Peer, "target", 0)
	}
	r.startInitiator(0)
	return r
}

// startInitiator gives the rig a new agent and endpoint.
func (r *rig) startInitiator(silence time.Duration) {
	r.here = r.newNode(SameProcess, "initiator", silence)
	if r.agent = r.here.host.agent; r.setup.Peer == SameAgent {
		r.there = r.here
	}
	r.endpoint = r.connect(r.there.address, r.setup.Path)
}

func (r *rig) newNode(place Placement, name string, silence time.Duration) *node {
	var p *process
	if place == OtherProcess {
		p = testutil.Must(takeProcess())(r.T)
	}
	return newNode(r.T, p, start{r.setup.Name, name, loopback(), secret + name, silence})
}

// run runs a subtest with agents of its own.
func (r *rig) run(name string, test func(*rig)) {
	r.Run(name, func(t *testing.T) { test(newRig(t, r.setup)) })
}

// within runs a subtest with the same agents.
func (r *rig) within(name string, test func()) {
	outer := r.T
	defer func() { r.T, r.here.t, r.there.t = outer, outer, outer }()
	r.Run(name, func(t *testing.T) {
		r.T, r.here.t, r.there.t = t, t, t
		test()
	})
}

func (r *rig) connect(address transfer.Address, path transfer.Path) *transfer.Endpoint {
	r.Helper()
	return testutil.Must(r.agent.Connect(r.ctx, address, transfer.EndpointOptions{Path: path}))(r.T)
}

// The seeds of what pair's regions hold.
const localSeed, remoteSeed = 1, 2

// pair returns a region on each side.
func (r *rig) pair(size int64) (local, remote buffer) {
	r.Helper()
	return r.here.create(r.setup.Memory, size, transfer.LocalOnly, localSeed), r.there.create(r.setup.Memory, size, transfer.ReadWrite, remoteSeed)
}

// A direction is put or get.
type direction string

const (
	toRemote direction = "put"
	toLocal  direction = "get"
)

var directions = []direction{toRemote, toLocal}

func (d direction) post(ctx context.Context, e *transfer.Endpoint, local, remote transfer.Span, opts transfer.PostOptions) *transfer.Request {
	if d == toLocal {
		return e.Get(ctx, local, remote, opts)
	}
	return e.Put(ctx, local, remote, opts)
}

func (d direction) postList(ctx context.Context, l *transfer.List, chosen transfer.Selection) *transfer.Request {
	if d == toLocal {
		return l.Get(ctx, chosen, quietly)
	}
	return l.Put(ctx, chosen, quietly)
}

// ends orders a local and a remote thing as source and destination.
func ends[T any](d direction, local, remote T) (source, destination T) {
	if d == toLocal {
		return remote, local
	}
	return local, remote
}

func (r *rig) put(local, remote transfer.Span) error {
	return r.endpoint.Put(r.ctx, local, remote, quietly).Wait(r.ctx)
}

func (r *rig) get(local, remote transfer.Span) error {
	return r.endpoint.Get(r.ctx, local, remote, quietly).Wait(r.ctx)
}

func (r *rig) prepare(local, remote []transfer.Span) *transfer.List {
	r.Helper()
	return testutil.Must(r.endpoint.Prepare(r.ctx, local, remote))(r.T)
}

// works checks that bytes go both ways between new regions. It allows for a connection that has been lost.
func (r *rig) works() {
	r.Helper()
	local, remote := r.pair(64 << 10)
	r.check(r.reconnected(func() error { return r.put(local.all(), remote.all()) }))
	remote.holds(localSeed)
	remote.fill(3)
	r.check(r.reconnected(func() error { return r.get(local.all(), remote.all()) }))
	local.holds(3)
}

// reconnected repeats an attempt until it does not meet a lost connection.
func (r *rig) reconnected(attempt func() error) (err error) {
	eventually(func() bool { err = attempt(); return !errors.Is(err, transfer.ErrUnreachable) })
	return err
}

func (r *rig) check(err error) { r.Helper(); testutil.Check(r.T, err) }

func (r *rig) fails(err error, allowed ...error) {
	r.Helper()
	testutil.WantOneOf(r.T, err, allowed...)
}

func (r *rig) briefly() context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, brief)
	r.Cleanup(cancel)
	return ctx
}

func pause() { time.Sleep(time.Millisecond) }

// eventually reports whether a condition comes true.
func eventually(condition func() bool) bool { return testutil.Poll(patience, condition) }

func spans(s ...transfer.Span) []transfer.Span { return s }
