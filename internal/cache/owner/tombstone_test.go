package owner

import (
	"context"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A herald is an empty backend that tells of tombstones, and whose writes wait for a gate.
type herald struct {
	gate chan struct{}
	told atomic.Pointer[[]proto.Tombstone]
}

func (*herald) Find(context.Context, tier.Query) ([]bool, error) { return nil, nil }
func (*herald) Close() error                                     { return nil }

func (*herald) Read(context.Context, proto.Part, int64, tier.Memory) (proto.Form, error) {
	return proto.Form{}, proto.ErrNotFound
}

func (h *herald) Write(context.Context, format.Header, tier.Memory) error {
	<-h.gate
	return nil
}

func (h *herald) Tombstones(context.Context) ([]proto.Tombstone, error) { return *h.told.Load(), nil }

func (h *herald) tell(plot proto.Plot) {
	h.told.Store(&[]proto.Tombstone{{Plot: plot, Time: 1, ForPeers: true}})
}

func openWithHerald(t *testing.T, dirs ...string) (*Owner, *herald) {
	h := &herald{gate: make(chan struct{})}
	h.told.Store(new([]proto.Tombstone))
	backend := tier.NewBackend(tier.Plugin{Kind: proto.Shared, Open: func(context.Context, tier.Env) (tier.Tier, error) { return h, nil }})
	o := testutil.Must(Open(t.Context(), Config{Arena: arena.OnHeap(1 << 20), Dirs: dirs, Backends: []tier.Backend{backend}}))(t)
	t.Cleanup(func() { testutil.Check(t, o.Close(context.Background())) })
	return o, h
}

func storeOne(t *testing.T, c *Client, shelf proto.Shelf) {
	request := proto.Request{Lease: 1, Part: proto.Part{Shelf: shelf, Key: keyOf(1)}, Bytes: 1}
	testutil.Check(t, c.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(g proto.Grant) { testutil.Check(t, g.Err) }))
	testutil.Check(t, c.End(t.Context(), []proto.Ending{{Lease: 1, Moved: true}}))
}

func TestATombstoneIsObeyedThoughAWriteWasSlow(t *testing.T) {
	for _, stall := range []time.Duration{time.Second, time.Minute} {
		t.Run(stall.String(), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				o, h := openWithHerald(t)
				storeOne(t, o.Connect(), shelfOfOne)
				h.tell(proto.Plot{})
				if time.Sleep(stall); stall == time.Minute {
					answer := testutil.Must(o.Connect().Lookup(t.Context(), proto.Query{Shelves: []proto.Shelf{shelfOfOne}, Keys: []proto.Key{keyOf(1)}}))(t)
					testutil.Equal(t, "hits while the write is stuck", len(answer.Tiers), 0)
				}
				close(h.gate)
				time.Sleep(10 * time.Minute)
				testutil.Equal(t, "chunks", o.Stats().Chunks, 0)
			})
		})
	}
}

func TestATombstoneFinishesAnErrandThatLapsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		o, h := openWithHerald(t)
		storeOne(t, o.Connect(), shelfOfOne)
		host{o}.Erase(testutil.Within(t, 7*time.Second), proto.Erasure{Everything: true, Time: 1}, func(tier.Erased) {})
		synctest.Wait()
		close(h.gate)
		h.tell(proto.Plot{})
		time.Sleep(10 * time.Minute)
		testutil.Equal(t, "chunks", o.Stats().Chunks, 0)
	})
}

func TestATombstoneOfNoTenantLeavesTheRecords(t *testing.T) {
	for name, tenant := range map[string]proto.Tenant{"bob": proto.TenantOf("bob"), "none": {}} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			synctest.Test(t, func(t *testing.T) {
				o, h := openWithHerald(t, dir)
				close(h.gate)
				c := o.Connect()
				testutil.Check(t, c.Announce(t.Context(), proto.Record{Split: "s"}))
				storeOne(t, c, proto.Shelf{Ranks: 1, Tenant: proto.TenantOf("alice")})
				testutil.Check(t, c.Flush(t.Context()))
				c.Close()
				h.tell(proto.Plot{OneTenant: true, Tenant: tenant})
				time.Sleep(time.Minute)
				testutil.Equal(t, "chunks", o.Stats().Chunks, 1)
				testutil.Equal(t, "records", len(testutil.Must(filepath.Glob(filepath.Join(dir, "*", "*.record")))(t)), 1)
			})
		})
	}
}
