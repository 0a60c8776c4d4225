package peers

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/fxamacker/cbor/v2"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
)

// latency is one way through the simulated network. A connection takes ten times as long.
const latency = 100 * time.Microsecond

var simulatedShelf = proto.Shelf{Ranks: 1}

// A world is a group of real owners and nodes in a synctest bubble. The network and etcd are its own, and time is the bubble's.
type world struct {
	*testing.T
	hostChunks, few int
	token           string
	key             transfer.Key

	mu sync.Mutex
	// machines has nil for one that is off.
	machines  []*machine
	byAddress map[transfer.Address]*machine
	listed    []etcd.Member
	instances map[string]string
	changed   chan struct{}
	runs      int
	// copies counts the running hosts that have each key. So it says what asking everyone would find.
	copies map[proto.Key]int
	// lookups has the numbers of the questions of lookups that await their answers.
	lookups map[uint64]bool
	traffic traffic
}

// traffic counts messages: of lookups, with their answers; with notices; and all others.
type traffic struct{ lookups, notices, others int }

// A machine is one run of a host, and its end of the network.
type machine struct {
	*world
	*node
	name    string
	address transfer.Address
	owner   *owner.Owner
	client  *owner.Client
	memory  []byte
	inbox   chan transfer.Notification
	// A machine that is dead is silent. One that is deaf takes messages and ignores them, as another release does.
	dead, deaf atomic.Bool
	lastLease  atomic.Uint64
	// These are guarded by the world's mutex.
	has                   map[proto.Key]bool
	open, mostOpen, loans int
}

func newWorld(t *testing.T, hosts, hostChunks, few int) *world {
	_, token, _ := strings.Cut(string(testutil.Must(testutil.Must(transfer.AddressFor("h:1", secret))(t).MarshalText())(t)), "h:1")
	w := &world{
		T: t, hostChunks: hostChunks, few: few, token: token, key: testutil.Must(transfer.ParseKey(someKey))(t),
		machines: make([]*machine, hosts), byAddress: map[transfer.Address]*machine{}, instances: map[string]string{},
		changed: make(chan struct{}), copies: map[proto.Key]int{}, lookups: map[uint64]bool{},
	}
	t.Cleanup(func() { w.kill(w.everyone()...) })
	w.start(w.everyone()...)
	time.Sleep((settlingBeats + 1) * time.Second)
	return w
}

func (w *world) everyone() (hosts []int) {
	for i := range w.machines {
		hosts = append(hosts, i)
	}
	return hosts
}

func nameOf(host int) string { return fmt.Sprintf("gpu-%04d:7400", host) }

// start has hosts start with empty arenas, at the addresses that they had.
func (w *world) start(hosts ...int) {
	started := make([]*machine, len(hosts))
	w.mu.Lock()
	for i, host := range hosts {
		m := &machine{world: w, name: nameOf(host), inbox: make(chan transfer.Notification, 1024), has: map[proto.Key]bool{}}
		m.address = testutil.Must(transfer.ParseAddress("telpher://" + m.name + w.token))(w)
		if w.runs++; w.instances[m.name] == "" {
			w.listed = append(w.listed, etcd.Member{Name: m.name, Address: m.address})
		}
		started[i], w.byAddress[m.address], w.instances[m.name] = m, m, fmt.Sprint(w.runs)
	}
	w.announce()
	w.mu.Unlock()
	for i, m := range started {
		m.boot()
		w.mu.Lock()
		w.machines[hosts[i]] = m
		w.mu.Unlock()
	}
}

func (m *machine) boot() {
	backend := tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(ctx context.Context, env tier.Env) (_ tier.Tier, err error) {
		m.node, err = open(ctx, Options{tuning: tuning{few: m.few, network: port{m}, membership: port{m}}}, env)
		return m.node, err
	}})
	config := owner.Config{Arena: arena.OnHeap(int64(m.hostChunks) * proto.PageBytes), Policy: "lru", Backends: []tier.Backend{backend}}
	m.owner = testutil.Must(owner.Open(m.Context(), config))(m)
	m.client = m.owner.Connect()
	testutil.Check(m, m.client.Subscribe(m.Context(), func(e proto.Event) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if e.Kind == proto.Stored && !m.dead.Load() {
			m.has[e.Key] = true
			m.copies[e.Key]++
		} else if m.has[e.Key] {
			delete(m.has, e.Key)
			m.copies[e.Key]--
		}
	}))
}

// kill has hosts fall silent. They stay listed.
func (w *world) kill(hosts ...int) {
	var killed []*machine
	w.mu.Lock()
	for _, host := range hosts {
		if m := w.machines[host]; m != nil {
			m.dead.Store(true)
			for key := range m.has {
				w.copies[key]--
			}
			m.has, w.machines[host], killed = nil, nil, append(killed, m)
		}
	}
	w.mu.Unlock()
	for _, m := range killed {
		testutil.Check(w, m.owner.Close(context.Background()))
	}
}

// unlist ends hosts' leases in etcd.
func (w *world) unlist(hosts ...int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, host := range hosts {
		delete(w.instances, nameOf(host))
	}
	w.listed = slices.DeleteFunc(w.listed, func(m etcd.Member) bool { return w.instances[m.Name] == "" })
	w.announce()
}

func (w *world) announce() {
	close(w.changed)
	w.changed = make(chan struct{})
}

// A port is a machine's network and membership.
type port struct{ m *machine }

func (p port) Members() ([]etcd.Member, <-chan struct{}) {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(p.m.listed), func(m etcd.Member) bool { return m.Name == p.m.name }), p.m.changed
}

func (p port) Instance(name string) string {
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	return p.m.instances[name]
}

func (p port) Address() transfer.Address   { return p.m.address }
func (p port) Close(context.Context) error { return nil }

func (p port) expose(memory []byte) (transfer.Key, error) {
	p.m.memory = memory
	return p.m.key, nil
}

func (p port) Receive(ctx context.Context) (transfer.Notification, error) {
	select {
	case n := <-p.m.inbox:
		return n, nil
	case <-ctx.Done():
		return transfer.Notification{}, ctx.Err()
	}
}

func (p port) dial(ctx context.Context, to transfer.Address) (link, error) {
	l := wire{p.m, to}
	if _, err := l.reach(ctx, 10*latency); err != nil {
		return nil, err
	}
	p.m.mu.Lock()
	defer p.m.mu.Unlock()
	p.m.open++
	p.m.mostOpen = max(p.m.mostOpen, p.m.open)
	return l, nil
}

type wire struct {
	from *machine
	to   transfer.Address
}

// reach returns the machine at the other end after a delay. If either is dead, it waits until ctx or this machine ends.
func (l wire) reach(ctx context.Context, delay time.Duration) (*machine, error) {
	time.Sleep(delay)
	l.from.mu.Lock()
	to := l.from.byAddress[l.to]
	l.from.mu.Unlock()
	if !to.dead.Load() && !l.from.dead.Load() {
		return to, nil
	}
	<-ctx.Done()
	return nil, fmt.Errorf("%w: %w", transfer.ErrUnreachable, context.Cause(ctx))
}

func (l wire) notify(ctx context.Context, data []byte) error {
	var m struct {
		Verb verb            `cbor:"1,keyasint"`
		ID   uint64          `cbor:"2,keyasint"`
		Keys cbor.RawMessage `cbor:"6,keyasint"`
	}
	if err := cbor.Unmarshal(data, &m); err != nil {
		return err
	}
	w := l.from.world
	w.mu.Lock()
	switch {
	case m.Verb == verbLocate || m.Verb == verbFind && m.Keys != nil:
		w.lookups[m.ID] = true
		w.traffic.lookups++
	case m.Verb == verbAnswer && w.lookups[m.ID]:
		delete(w.lookups, m.ID)
		w.traffic.lookups++
	case m.Verb == verbNotify:
		w.traffic.notices++
	default:
		w.traffic.others++
	}
	w.mu.Unlock()
	to, err := l.reach(ctx, latency)
	if err != nil || to.deaf.Load() {
		return err
	}
	select {
	case to.inbox <- transfer.Notification{Data: data}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (l wire) get(ctx context.Context, runs []run) error {
	to, err := l.reach(ctx, 2*latency)
	if err != nil {
		return err
	}
	to.mu.Lock()
	defer to.mu.Unlock()
	to.loans++
	for _, r := range runs {
		copy(l.from.memory[r.local.Offset:][:r.local.Size], to.memory[r.remote.Offset:])
	}
	return nil
}

func (l wire) Close() error {
	l.from.mu.Lock()
	defer l.from.mu.Unlock()
	l.from.open--
	return nil
}

// move stores or loads a chunk, which holds its key.
func (m *machine) move(store bool, key proto.Key) error {
	lease, granted := m.lastLease.Add(1), make(chan proto.Grant, 1)
	request := proto.Request{Lease: lease, Part: proto.Part{Shelf: simulatedShelf, Key: key}, Bytes: int64(len(key))}
	if err := m.client.Begin(proto.Batch{Store: store, Wait: true, Requests: []proto.Request{request}}, func(g proto.Grant) { granted <- g }); err != nil {
		return err
	}
	select {
	case g := <-granted:
		if g.Extents == nil {
			return g.Err
		} else if data := m.client.Arena().Slice(g.Extents[0]); store {
			copy(data, key[:])
		} else if !bytes.HasPrefix(data, key[:]) {
			m.Error("a load succeeded with wrong bytes")
		}
		return m.client.End(m.Context(), []proto.Ending{{Lease: lease, Moved: true}})
	case <-m.client.Done():
		return proto.ErrClosed
	}
}

func (m *machine) store(keys ...proto.Key) {
	for _, key := range keys {
		if err := m.move(true, key); err != nil && !errors.Is(err, proto.ErrClosed) {
			m.Error(err)
		}
	}
}

func (m *machine) lookUp(each bool, keys ...proto.Key) []proto.Tier {
	answer, err := m.client.Lookup(m.Context(), proto.Query{Shelves: []proto.Shelf{simulatedShelf}, Keys: keys, Each: each})
	testutil.Check(m, err)
	return answer.Tiers
}

// hits looks a prompt up, and returns how many of its leading chunks then load.
func (m *machine) hits(keys ...proto.Key) (hits int) {
	for found := len(m.lookUp(false, keys...)); hits < found && m.move(false, keys[hits]) == nil; {
		hits++
	}
	return hits
}
