// Package peers is a cache tier made of other hosts' caches. On a local miss an owner finds out which peer has the chunk,
// and reads it straight from that peer's arena. It serves them in the same way.
//
// Every peer can read the whole arena of every other, so a group is one trust domain.
package peers

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
)

const (
	// maxStatic bounds the static list, and maxMembers a group in etcd.
	maxStatic  = 1024
	maxMembers = 2048
	// defaultFew is the size of group up to which asking everyone takes no more messages than keeping locations does.
	defaultFew = 8
)

// defaultAgentSilence lets Close give up on a peer that has the arena mapped before the owner gives up on Close.
const defaultAgentSilence = 5 * time.Second

// Options say who the peers are. They need Etcd, Static or both.
type Options struct {
	// Agent configures this owner's end of the transfers. Its zero value listens on loopback, which only
	// peers on this host can reach. Peers connect to each other both ways, at their advertised addresses.
	// Its Silence defaults to 5 seconds here, and CheckGets is always set.
	Agent transfer.Options
	// Etcd, if set, is where the group's members find each other.
	Etcd *etcd.Options
	// Static has the host and port of up to 1,024 peers that share Agent.Secret. This owner may be among them.
	// Each lookup that misses asks them all, so a large group needs Etcd.
	Static []string

	// tuning is for tests.
	tuning tuning
}

type tuning struct {
	path transfer.Path
	// patience is how long a lookup waits for a peer. One that takes longer is not asked again until it answers a probe.
	patience time.Duration
	// beat is the time between probes of a peer that is down, and between the renewals of a loan, which lasts five beats.
	beat time.Duration
	// silence is how long a probe, a renewal or an answer may take, with connecting.
	silence time.Duration
	// stall is how long a loan may bring no bytes. It is shorter than the owner's own limit, which would blame all peers for one.
	stall time.Duration
	// few is the largest group, with this node, in which a lookup asks everyone.
	few int
	// network and membership, if set, stand in for the agent and for etcd.
	network    network
	membership membership
}

// A membership is an etcd.Group.
type membership interface {
	Members() (members []etcd.Member, changed <-chan struct{})
	Instance(name string) string
}

// New returns the tier, for [kvcache.Options.Backends]. Nothing happens until the cache is opened.
func New(opts Options) kvcache.Backend {
	return tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(ctx context.Context, env tier.Env) (tier.Tier, error) {
		n, err := open(ctx, opts, env)
		if err != nil {
			return nil, err
		}
		return n, nil
	}})
}

// A node is one owner's place in the group.
type node struct {
	tuning
	env tier.Env
	log *slog.Logger
	// segments are the arena's.
	segments []transfer.Key
	// summing has this node compare checksums with its lenders, since its gets may take a path that has none. TCP has its own, or TLS.
	summing bool
	// name is this node's in etcd, and self its hash.
	name string
	self hostID
	// id tells a node that it has asked itself, and address is where its answers go.
	id      uint64
	address []byte
	// join is nil without etcd, and group also while a node that resumes is refused.
	join   func(context.Context) error
	group  atomic.Pointer[etcd.Group]
	static []transfer.Address

	life       context.Context
	end        context.CancelFunc
	background sync.WaitGroup
	closing    sync.Once
	// staying has Close leave the node in etcd.
	staying atomic.Bool
	// spawning orders the end of life against goroutines that start.
	spawning sync.RWMutex

	roster    roster
	links     links
	lanes     lanes
	questions questions
	holders   holders
	lender    lender
	// placement is replaced whenever the members change.
	placement atomic.Pointer[placement]
	locations locations
	publisher publisher
	// lastID numbers questions. It starts anywhere, so that an answer to an earlier run matches none.
	lastID atomic.Uint64
	// hearings counts the times that it has asked for tombstones.
	hearings atomic.Uint64
	// announcements counts those of this owner's clients, and announcedBeats the beats since the last.
	announcements, announcedBeats atomic.Uint64
}

func open(ctx context.Context, opts Options, env tier.Env) (_ *node, err error) {
	n := &node{tuning: opts.tuning, env: env, log: env.Log, id: rand.Uint64()}
	n.patience, n.beat = cmp.Or(n.patience, 250*time.Millisecond), cmp.Or(n.beat, time.Second)
	n.silence, n.stall = cmp.Or(n.silence, 2*time.Second), cmp.Or(n.stall, 8*time.Second)
	n.summing = len(opts.Agent.Transports) > 0
	n.few = cmp.Or(n.few, defaultFew)
	n.placement.Store(new(placement))
	n.lastID.Store(rand.Uint64())
	if n.static, err = opts.staticAddresses(); err != nil {
		return nil, err
	}
	if n.network == nil {
		opts.Agent.CheckGets = true
		opts.Agent.Logger = cmp.Or(opts.Agent.Logger, env.Log)
		opts.Agent.Silence = cmp.Or(opts.Agent.Silence, defaultAgentSilence)
		agent, err := transfer.NewAgent(opts.Agent)
		if err != nil {
			return nil, err
		}
		n.network = agentNetwork{agent, n.path}
	}
	// By default a restart at the same host and port replaces the earlier run at once.
	n.name = cmp.Or(opts.Agent.Name, strings.TrimPrefix(n.network.Address().String(), "telpher://"))
	n.self = hostIDOf(n.name)
	n.life, n.end = context.WithCancel(context.Background())
	n.lender.guest = env.Connect()
	if err := n.start(ctx, opts); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *node) start(ctx context.Context, opts Options) (err error) {
	for i := range n.env.Arena.Nodes {
		segment, err := n.network.expose(n.env.Arena.Slice(n.env.Arena.Segment(i)))
		if err != nil {
			return err
		}
		n.segments = append(n.segments, segment)
	}
	if n.address, err = n.network.Address().MarshalText(); err != nil {
		return err
	}
	n.background.Go(n.receive)
	if opts.Etcd != nil {
		options := *opts.Etcd
		options.Logger = cmp.Or(options.Logger, n.log)
		n.join = func(ctx context.Context) error {
			group, err := etcd.Join(ctx, options, n.name, n.network.Address())
			n.group.Store(group)
			return err
		}
		if err := n.join(ctx); n.env.Resuming && errors.Is(err, etcd.ErrRefused) {
			n.log.Warn("out of the etcd group, for now", "error", err)
		} else if err != nil {
			return err
		}
	}
	changed := n.readMembers()
	n.background.Go(func() { n.tend(changed) })
	if opts.Etcd != nil || n.membership != nil {
		if err := n.lender.guest.Subscribe(ctx, n.publishEvent); err != nil {
			return err
		}
		n.background.Go(n.republish)
	}
	n.log.Info("serving peers", "address", n.network.Address())
	return nil
}

func (o *Options) staticAddresses() (addresses []transfer.Address, err error) {
	switch {
	case o.Etcd == nil && len(o.Static) == 0 && o.tuning.membership == nil:
		return nil, proto.Invalidf("neither etcd nor a static list says who the peers are")
	case len(o.Static) > maxStatic:
		return nil, proto.Invalidf("a static list of %d: the limit is %d", len(o.Static), maxStatic)
	case len(o.Static) > 0 && o.Agent.Secret == "":
		return nil, proto.Invalidf("a static list needs a secret that all its peers share")
	}
	for _, hostPort := range o.Static {
		address, err := transfer.AddressFor(strings.TrimSpace(hostPort), o.Agent.Secret)
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, address)
	}
	return addresses, nil
}

// spawn starts work that Close waits for, unless the node is closing.
func (n *node) spawn(work func()) (started bool) {
	n.spawning.RLock()
	defer n.spawning.RUnlock()
	if started = n.life.Err() == nil; started {
		n.background.Go(work)
	}
	return started
}

// Stay implements tier.Member. The lease is renewed meanwhile, however long a successor takes.
func (n *node) Stay() (withdraw func()) {
	n.staying.Store(true)
	return n.withdraw
}

func (n *node) withdraw() {
	if err := n.group.Load().Close(context.Background()); err != nil {
		n.log.Warn("this host stays in etcd until its lease expires", "error", err)
	}
}

// Close implements tier.Tier.
func (n *node) Close() (err error) {
	n.closing.Do(func() {
		// At the same time as the agent, since each may have to outwait a host that is silent.
		if !n.staying.Load() {
			n.spawn(n.withdraw)
		}
		n.spawning.Lock()
		n.end()
		n.spawning.Unlock()
		err = n.network.Close(context.Background())
		if n.background.Wait(); !n.staying.Load() {
			n.withdraw() // It may have joined only just now.
		}
		n.lender.guest.Close()
	})
	return err
}
