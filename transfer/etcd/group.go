// Package etcd lets transfer agents find each other. Each publishes its address
// under a lease in an etcd cluster, and watches for the others'.
//
// An address holds its agent's secret: whoever can read the group's keys can
// reach every agent in it. Use etcd's TLS and authentication on a shared network.
//
// No transfer waits for etcd. An agent publishes again by itself if its lease expires, its key
// is removed, or etcd comes back empty. A silent etcd is noticed within one [Options.TTL].
//
// A group has up to 16,384 agents, and further ones are ignored with a warning. Each join and leave
// is an event for every member, so N agents that all reconnect cost etcd N² small messages.
package etcd

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"sync"

	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/telpher-io/telpher/transfer"
)

var (
	// ErrUnavailable means that etcd cannot be reached, or cannot serve just now.
	ErrUnavailable = errors.New("etcd is unavailable")
	// ErrRefused means that the user, the password, the permissions or a certificate were not accepted.
	ErrRefused = errors.New("no access to etcd")
	// ErrNameTaken means that an agent which joined later has the same name, and that the group knows only that one.
	ErrNameTaken = errors.New("another agent has taken the name")

	errLeft = fmt.Errorf("the group is %w", transfer.ErrClosed)
)

// A Member is another agent of the group.
type Member struct {
	Name    string
	Address transfer.Address
}

// A Group is one agent's membership, and its view of the others. It is safe for concurrent use.
type Group struct {
	opts             Options
	name, key, value string
	stop             context.CancelFunc
	// joined gets the result of the first attempt, and stopped closes when run has returned.
	joined  chan error
	stopped chan struct{}
	closing sync.Once

	// These are run's alone while it lasts.
	lease  clientv3.LeaseID
	roster roster

	mu      sync.Mutex
	members []Member
	// keys has the key of each name.
	keys    map[string]string
	err     error
	changed chan struct{}
}

func (g *Group) zero() bool { return g == nil || g.stop == nil }

// Join publishes address under name, and keeps it published and the members
// current until Close. ctx bounds only the joining.
//
// If etcd answers, the members are known when Join returns. If it cannot be reached
// within 5 seconds, Join succeeds all the same and keeps trying: see [Group.Err].
// It fails with [ErrRefused] or [transfer.ErrInvalid] where trying again would not help.
//
// A name is up to 255 bytes of text without a slash. Of several agents under one
// name, the one that published last is the member, so a restart takes effect at once.
func Join(ctx context.Context, opts Options, name string, address transfer.Address) (*Group, error) {
	if err := opts.complete(); err != nil {
		return nil, fmt.Errorf("%w: etcd: %w", transfer.ErrInvalid, err)
	}
	if !validName(name) {
		return nil, fmt.Errorf("%w: etcd: the name %.300q is not 1 to %d bytes of text without a slash", transfer.ErrInvalid, name, maxNameBytes)
	}
	value, err := address.MarshalText()
	if err != nil {
		return nil, fmt.Errorf("etcd: the address of %q: %w", name, err)
	}
	g := &Group{
		opts: opts, name: name, key: opts.Prefix + name + "/" + rand.Text(), value: string(value),
		joined: make(chan error, 1), stopped: make(chan struct{}), changed: make(chan struct{}),
		roster: roster{prefix: opts.Prefix, log: opts.Logger, entries: map[string]entry{}},
	}
	var life context.Context
	life, g.stop = context.WithCancel(context.Background())
	go g.run(life)
	select {
	case err = <-g.joined:
		if !errors.Is(err, ErrRefused) {
			return g, nil
		}
	case <-ctx.Done():
		err = fmt.Errorf("joining etcd at %s: %w", g.endpoints(), context.Cause(ctx))
	}
	_ = g.Close(context.WithoutCancel(ctx)) // At worst, the lease expires.
	return nil, err
}

// Members returns the other agents in the order of their names, and a channel that
// closes when they, their instances or [Group.Err] next change. While etcd is away, they are the last known.
// After Close there are none, and the channel is nil.
func (g *Group) Members() (members []Member, changed <-chan struct{}) {
	if g.zero() {
		return nil, nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.members), g.changed
}

// Instance returns text that is new for each Join under a name, or "" if the group has no such name. It shows a restart that kept its address.
func (g *Group) Instance(name string) string {
	if g.zero() {
		return ""
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	_, instance := path.Split(g.keys[name])
	return instance
}

// Err returns nil while this agent is published and the members are current. Otherwise
// it wraps one of this package's errors, which pass once their cause does, or after Close [transfer.ErrClosed].
func (g *Group) Err() error {
	if g.zero() {
		return fmt.Errorf("%w: a Group that Join did not make", transfer.ErrInvalid)
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.err
}

// Close withdraws the address at once. If etcd does not answer before ctx ends, or within
// 5 seconds, Close says so, and the address goes when its lease expires.
// Later calls do nothing, nor does one on the nil that a failed Join returns.
func (g *Group) Close(ctx context.Context) (err error) {
	if g.zero() {
		return nil
	}
	g.closing.Do(func() {
		g.stop()
		<-g.stopped
		g.mu.Lock()
		close(g.changed)
		g.members, g.keys, g.err, g.changed = nil, nil, errLeft, nil
		g.mu.Unlock()
		if err = g.withdraw(ctx); err != nil {
			err = fmt.Errorf("withdrawing %q: %w", g.name, g.explain(err))
		}
	})
	return err
}

// show makes the roster and the state of the session visible.
func (g *Group) show(err error) {
	members, keys := g.roster.members(g.name)
	if holder := keys[g.name]; err == nil && holder != g.key {
		err = fmt.Errorf("%w %q: its key is %q", ErrNameTaken, g.name, holder)
	}
	g.mu.Lock()
	before := g.err
	// The wording of a failure varies from one attempt to the next, its kind does not.
	sameState := errors.Is(errors.Unwrap(err), errors.Unwrap(before))
	if !sameState || !slices.Equal(members, g.members) || !maps.Equal(keys, g.keys) {
		close(g.changed)
		g.changed = make(chan struct{})
	}
	g.members, g.keys, g.err = members, keys, err
	g.mu.Unlock()

	switch {
	case sameState:
	case err != nil:
		g.opts.Logger.Warn("out of the etcd group, for now", "name", g.name, "error", err)
	default:
		g.opts.Logger.Info("back in the etcd group", "name", g.name, "members", len(members))
	}
}

func (g *Group) endpoints() string { return strings.Join(g.opts.Endpoints, ",") }
