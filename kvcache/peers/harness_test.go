package peers

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"log/slog"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

const (
	secret     = "a secret for the tests alone"
	ramBytes   = 40 << 20
	partBytes  = 3<<20 + 17
	longEnough = 30 * time.Second
	// bulkBytes is more than a control connection carries in a test, so a stream beyond it carries a part.
	bulkBytes = 256 << 10
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// options take TCP, as peers in two processes do, and are patient with a busy machine.
func options(static ...string) Options {
	return Options{Agent: transfer.Options{Secret: secret, Silence: longEnough}, Static: static, tuning: tuning{
		path: transfer.TCP, patience: longEnough, silence: longEnough, stall: 2 * longEnough,
	}}
}

// nobody is a port that refuses, for a host that only lends.
func nobody(t testing.TB) string {
	r := newRelay(t, "")
	r.down.Store(true)
	return r.Addr().String()
}

// A host is an owner with its node.
type host struct {
	*testing.T
	*node
	owner     *owner.Owner
	client    *owner.Client
	lastLease atomic.Uint64
	logged    testutil.Log
	// beforeRead, if set, is called once the owner has made room for a part from a peer.
	beforeRead func()
}

// Read implements tier.Tier.
func (h *host) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	if h.beforeRead != nil {
		h.beforeRead()
	}
	return h.node.Read(ctx, part, plainBytes, into)
}

func (h *host) awaitLog(words string) {
	h.Helper()
	testutil.Eventually(h.T, "the log to say: "+words, func() bool { return h.logged.Count(words) > 0 })
}

func newHost(t *testing.T, opts Options, dirs ...string) *host {
	return newHostWith(t, opts, owner.Config{Dirs: dirs})
}

func newHostWith(t *testing.T, opts Options, config owner.Config) *host {
	h := &host{T: t}
	backend := tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(ctx context.Context, env tier.Env) (_ tier.Tier, err error) {
		h.node, err = open(ctx, opts, env)
		return h, err
	}})
	config.RAMBytes, config.Policy, config.Backends = ramBytes, "lru", []tier.Backend{backend}
	config.Log, config.Stall = slog.New(slog.NewTextHandler(&h.logged, nil)), cmp.Or(config.Stall, 2*longEnough)
	h.owner = testutil.Must(owner.Open(t.Context(), config))(t)
	h.client = h.owner.Connect()
	t.Cleanup(h.stop)
	return h
}

func (h *host) stop() { testutil.Check(h, h.owner.Close(context.Background())) }

func (h *host) hostPort() string {
	return strings.TrimPrefix(h.network.Address().String(), "telpher://")
}

// lease runs use on a part's bytes in the arena.
func (h *host) lease(store bool, part proto.Part, size int64, form proto.Form, use func([][]byte)) (proto.Tier, error) {
	id, granted := h.lastLease.Add(1), make(chan proto.Grant, 1)
	batch := proto.Batch{Store: store, Wait: true, Requests: []proto.Request{{Lease: id, Part: part, Bytes: size, Tokens: form.Tokens}}}
	if err := h.client.Begin(batch, func(g proto.Grant) { granted <- g }); err != nil {
		return 0, err
	}
	var g proto.Grant
	select {
	case g = <-granted:
	case <-time.After(longEnough):
		return 0, errors.New("the lease hangs")
	}
	if g.Extents == nil {
		return g.Tier, g.Err
	}
	use(h.client.Arena().Slices(g.Extents))
	return g.Tier, h.client.End(h.Context(), []proto.Ending{{Lease: id, Moved: true, Form: form}})
}

func (h *host) store(part proto.Part, data []byte) {
	h.storeAs(part, int64(len(data)), proto.Form{}, data)
}

func (h *host) storeAs(part proto.Part, plainBytes int64, form proto.Form, data []byte) {
	_, err := h.lease(true, part, plainBytes, form, func(buffers [][]byte) {
		for _, b := range buffers {
			data = data[copy(b, data):]
		}
	})
	if err != nil {
		h.Error(err)
	}
}

// load fails the test if it succeeds with other bytes.
func (h *host) load(part proto.Part, want []byte) (proto.Tier, error) {
	return h.lease(false, part, int64(len(want)), proto.Form{}, func(buffers [][]byte) {
		if !bytes.Equal(bytes.Join(buffers, nil)[:len(want)], want) {
			h.Error("a load succeeded with wrong bytes")
		}
	})
}

func (h *host) wantLoad(part proto.Part, want []byte, from proto.Tier) {
	h.Helper()
	if got, err := h.load(part, want); got != from || err != nil {
		h.Fatalf("loaded from %v with error %v, want from %v", got, err, from)
	}
}

// flood pushes all that can go out of the arena.
func (h *host) flood() {
	filler := bytes.Repeat([]byte{0xEE}, ramBytes/10)
	for range 11 {
		h.store(newPart(), filler)
		testutil.Check(h, h.client.Flush(h.Context()))
	}
}

func (h *host) awaitMembers(known, down int) {
	h.Helper()
	testutil.Eventually(h.T, "the members to settle", func() bool {
		k, d := h.Members()
		return k == known && d == down
	})
}

func newPart() (part proto.Part) {
	part.Shelf.Ranks = 1
	rand.Read(part.Key[:])
	return part
}

func newData() []byte {
	data := make([]byte, partBytes)
	rand.Read(data)
	return data
}

// A relay stands between an asker and a lender. It can go down, lag, and stall or spoil the bytes of parts.
type relay struct {
	net.Listener
	down, spoil atomic.Bool
	lag         atomic.Int64
	stalled     sync.RWMutex
	// holding is set once bytes of a part wait for stalled, or have.
	holding atomic.Bool
	conns   sync.Map
}

func newRelay(t testing.TB, to string) *relay {
	r := &relay{Listener: testutil.Must(net.Listen("tcp", "127.0.0.1:0"))(t)}
	t.Cleanup(func() { r.Close(); r.outage() })
	go func() {
		for {
			asker, err := r.Accept()
			if err != nil {
				return
			}
			go r.carry(asker, to)
		}
	}()
	return r
}

func (r *relay) carry(asker net.Conn, to string) {
	defer asker.Close()
	if r.conns.Store(asker, true); r.down.Load() {
		return
	}
	lender, err := net.Dial("tcp", to)
	if err != nil {
		return
	}
	defer lender.Close()
	go func() { _, _ = io.Copy(lender, asker); lender.Close() }()
	buffer := make([]byte, 64<<10)
	for carried, n := 0, 0; err == nil; carried += n {
		n, err = lender.Read(buffer)
		time.Sleep(time.Duration(r.lag.Load()))
		if carried > bulkBytes && n > 1000 {
			r.holding.Store(true)
			r.stalled.RLock()
			if r.spoil.Swap(false) {
				buffer[n/2]++
			}
			r.stalled.RUnlock()
		}
		_, _ = asker.Write(buffer[:n])
	}
}

func (r *relay) outage() (restore func()) {
	r.down.Store(true)
	for conn := range r.conns.Range {
		conn.(net.Conn).Close()
	}
	return func() { r.down.Store(false) }
}

func (r *relay) stall() (resume func()) {
	r.stalled.Lock()
	return sync.OnceFunc(r.stalled.Unlock)
}
