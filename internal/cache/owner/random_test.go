package owner

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

var seedsFlag = flag.Uint64("seeds", 12, "runs of TestBooksBalance")

// A bookRun plays several clients at once, which may leave with their leases in hand.
type bookRun struct {
	*Owner
	t      *testing.T
	random *rand.Rand
	// clients are those not closed yet, abandoned or not.
	clients []*Client
	number  uint64

	grantsMu sync.Mutex
	// grants has every lease that has been asked for, until it is ended or refused.
	grants []*asked
}

type asked struct {
	proto.Request
	client *Client
	store  bool
	grant  *proto.Grant
}

func TestBooksBalance(t *testing.T) {
	for seed := range *seedsFlag {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			config := Config{RAMBytes: 512 << 10, Policy: []string{"adaptive", "lru"}[seed%2], Threads: 2, Stall: 40 * time.Millisecond}
			for range seed % 3 {
				config.Dirs, config.CapacityBytes = append(config.Dirs, t.TempDir()), config.CapacityBytes+1<<20
			}
			far, shared := t.TempDir(), t.TempDir()
			system := chaos.New(seed, 50*time.Millisecond, append([]string{far, shared}, config.Dirs...))
			config.System = system
			if seed%12 >= 6 {
				config.Backends = []tier.Backend{backendIn(far, system, proto.S3), backendIn(far, system, proto.Peer)}
			}
			if seed%12 >= 9 {
				config.SharedDir, config.SharedCapacityBytes = shared, 1<<20
			}
			r := startBookRun(t, seed, config)
			system.SetActive(true)
			for step := range 3000 {
				r.step()
				if step%700 == 699 {
					_, _ = r.Forget(t.Context(), proto.Erasure{Everything: step%1400 == 699}) // The faults may fail it.
				}
				if step%10 == 0 {
					testutil.Check(t, r.audit(r.clients, false))
					time.Sleep(time.Millisecond) // The disk gets its share of the run.
				}
			}
			system.SetActive(false)
			r.finish()
		})
	}
}

// backendIn returns a directory in the role of a backend.
func backendIn(dir string, system drive.System, kind proto.Tier) tier.Backend {
	return tier.NewBackend(tier.Plugin{Kind: kind, ReadOnly: kind == proto.Peer, Open: func(_ context.Context, env tier.Env) (tier.Tier, error) {
		d := drive.New(dir, drive.Options{System: system, Threads: 2, Log: env.Log})
		if kind == proto.Peer {
			return tier.Directory(d), nil
		}
		return tier.Directory(d), d.Prepare()
	}})
}

func startBookRun(t *testing.T, seed uint64, config Config) *bookRun {
	// On a busy machine, even opening may outlast so short a stall.
	o, err := Open(t.Context(), config)
	for tries := 0; err != nil && tries < 100; tries++ {
		o, err = Open(t.Context(), config)
	}
	testutil.Check(t, err)
	t.Cleanup(func() {
		_ = o.Close(context.Background()) // It may not outwait a stall, which the next line does.
		o.background.Wait()
	})
	o.mu.Lock()
	o.ramPolicy, o.diskPolicy = newLedger(o.ramPolicy), newLedger(o.diskPolicy)
	o.mu.Unlock()
	return &bookRun{Owner: o, t: t, random: rand.New(rand.NewPCG(seed, 0)), clients: []*Client{o.Connect(), o.Connect(), o.Connect(), o.ConnectGuest()}}
}

func (r *bookRun) step() {
	r.number++
	i := r.random.IntN(len(r.clients))
	c, ranks := r.clients[i], uint8(1+r.random.IntN(2))
	part := proto.Part{Shelf: proto.Shelf{Ranks: ranks}, Key: proto.Key{byte(1 + r.random.IntN(40))}, Rank: uint8(r.random.IntN(int(ranks)))}
	switch choice := r.random.IntN(100); {
	case choice < 35:
		r.begin(c, part, choice < 20)
	case choice < 85:
		r.endOne()
	case choice < 95:
		q := proto.Query{Shelves: []proto.Shelf{part.Shelf}, Keys: []proto.Key{part.Key, {part.Key[0] + 1}}, Each: choice%2 == 0}
		q.Hold, q.HoldFor = r.number, time.Duration(r.random.IntN(20))*time.Millisecond
		q.Local = choice > 87             // The others may have to outwait a stall.
		_, _ = c.Lookup(r.t.Context(), q) // An abandoned client is refused.
	case choice < 96:
		c.Abandon()
	case choice < 97 || c.abandoned:
		r.close(c)
		r.clients[i] = r.newClient(c.guest)
	}
}

// content is what a part holds. Its length is from 1 byte to 15 pages.
func content(part proto.Part) []byte {
	return bytes.Repeat([]byte{part.Key[0] + 64*(part.Shelf.Ranks+part.Rank)}, 1+int(part.Key[0]-1)*1500)
}

func (r *bookRun) begin(c *Client, part proto.Part, store bool) {
	a := &asked{client: c, store: store}
	a.Request = proto.Request{Lease: r.number, Part: part, Parent: proto.Key{part.Key[0] - 1}, Bytes: int64(len(content(part)))}
	err := c.Begin(proto.Batch{Store: store, Wait: r.random.IntN(2) == 0, Requests: []proto.Request{a.Request}}, func(g proto.Grant) {
		r.grantsMu.Lock()
		defer r.grantsMu.Unlock()
		if a.grant != nil {
			r.t.Errorf("lease %d is answered twice", g.Lease)
		}
		a.grant = &g
	})
	if err == nil {
		r.grants = append(r.grants, a)
	}
}

// endOne moves a lease's bytes if it has been granted, even after its client was abandoned, and mostly ends it.
func (r *bookRun) endOne() {
	if len(r.grants) == 0 {
		return
	}
	i := r.random.IntN(len(r.grants))
	a := r.grants[i]
	r.grantsMu.Lock()
	grant := a.grant
	r.grantsMu.Unlock()
	moved := grant != nil && grant.Extents != nil
	if moved {
		rest := content(a.Part)
		for _, memory := range r.arena.Slices(grant.Extents) {
			if memory = memory[:min(len(memory), len(rest))]; a.store {
				copy(memory, rest)
			} else if !bytes.HasPrefix(rest, memory) {
				r.t.Fatalf("wrong bytes for %+v", a.Request)
			}
			rest = rest[len(memory):]
		}
	} else if grant == nil && r.random.IntN(20) > 0 {
		return
	}
	if a.client.End(context.Background(), []proto.Ending{{Lease: a.Lease, Moved: moved && r.random.IntN(10) > 0}}) == nil {
		r.grants = slices.Delete(r.grants, i, i+1)
	}
}

func (r *bookRun) close(c *Client) {
	r.grants = slices.DeleteFunc(r.grants, func(a *asked) bool { return a.client == c })
	c.Close()
}

// finish wants the books exact once I/O has ended, both with leases in hand and without.
func (r *bookRun) finish() {
	settle := func() {
		for began := time.Now(); ; time.Sleep(time.Millisecond) {
			if err := r.audit(r.clients, true); err == nil {
				return
			} else if time.Since(began) > 20*time.Second {
				r.t.Fatal(err)
			}
		}
	}
	for _, c := range r.clients {
		c.Abandon()
	}
	settle()
	for _, c := range r.clients {
		r.close(c)
	}
	settle()
	if s := r.Stats(); s.LoadedBytes == 0 || s.RAMEvictions == 0 {
		r.t.Fatalf("the run did too little: %+v", s)
	}
}

func TestIndexAgainstAMap(t *testing.T) {
	x, model, random := newIndex(), map[proto.Part]*entry{}, rand.New(rand.NewPCG(1, 1))
	for step := range 100_000 {
		part := proto.Part{Shelf: proto.Shelf{Ranks: uint8(1 + random.IntN(2))}, Key: proto.Key{byte(random.IntN(256)), byte(random.IntN(8))}}
		s, found := x.shelf(part.Shelf), make([]*entry, 1)
		if x.findAll(&s, []proto.Key{part.Key}, found); found[0] != model[part] || x.count != len(model) {
			t.Fatalf("step %d: found %p among %d, want %p among %d", step, found[0], x.count, model[part], len(model))
		}
		// The table fills and empties in turn.
		if random.IntN(5) != 0 == (step/20_000%2 == 0) {
			model[part] = x.obtain(&s, &part.Key)
		} else if found[0] != nil {
			x.remove(found[0])
			delete(model, part)
		}
	}
}
