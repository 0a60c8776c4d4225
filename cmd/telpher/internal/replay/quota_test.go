package replay

import (
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A guest is one tenant's requests to an owner, with chunks of a page.
type guest struct {
	testing.TB
	client *owner.Client
	tenant proto.Tenant
	hits   int
}

func (g *guest) ask(ids []uint64) {
	q := proto.Query{Shelves: []proto.Shelf{{Ranks: 1, Tenant: g.tenant}}, Keys: make([]proto.Key, len(ids))}
	for i, id := range ids {
		binary.LittleEndian.PutUint64(q.Keys[i][:], id+1)
	}
	found := len(testutil.Must(g.client.Lookup(g.Context(), q))(g).Tiers)
	for i := found; i < len(ids); i++ {
		request := proto.Request{Part: proto.Part{Shelf: q.Shelves[0], Key: q.Keys[i]}, Bytes: proto.PageBytes}
		if i > 0 {
			request.Parent = q.Keys[i-1]
		}
		testutil.Check(g, g.client.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(proto.Grant) {}))
		testutil.Check(g, g.client.End(g.Context(), []proto.Ending{{Moved: true}}))
	}
	g.hits += found
}

// hitsAmong has tenants take turns with their requests, in room for so many chunks. After each turn, tenant 9 stores flood new
// chunks. It asks for those of its last turn again first, since the policy by itself gives up what is never reused.
// A crowd of further tenants has stored a chunk each before all that.
func hitsAmong(t testing.TB, config owner.Config, chunks int64, flood, crowd int, requests ...[]trace.Request) (hits []int) {
	config.Arena, config.Scheduler = arena.OnHeap(chunks*proto.PageBytes), seeded{}
	o := testutil.Must(owner.Open(t.Context(), config))(t)
	defer o.Close(t.Context())
	guests, flooder := make([]guest, len(requests)), guest{TB: t, client: o.Connect(), tenant: proto.Tenant{9}}
	for i := range guests {
		guests[i] = guest{TB: t, client: flooder.client, tenant: proto.Tenant{byte(1 + i)}}
	}
	for i := range crowd {
		(&guest{TB: t, client: flooder.client, tenant: proto.Tenant{0xff, byte(i)}}).ask([]uint64{0})
	}
	fresh, next := make([]uint64, flood), uint64(0)
	for turn := range requests[0] {
		for i := range guests {
			guests[i].ask(requests[i][turn].Chunks)
		}
		flooder.ask(fresh[:min(turn*flood, flood)])
		for i := range fresh {
			fresh[i], next = next, next+1
		}
		flooder.ask(fresh)
	}
	for _, g := range guests {
		hits = append(hits, g.hits)
	}
	return hits
}

// isolation returns the least share that two tenants keep beside a flood, of the hits that each has in a cache of its quota's size.
func isolation(t testing.TB, config owner.Config, share int64, crowd int, first, second []trace.Request) (least float64) {
	least = 2
	together := hitsAmong(t, config, 3*share+int64(crowd), 100, crowd, first, second)
	for i, requests := range [][]trace.Request{first, second} {
		least = min(least, float64(together[i])/float64(hitsAmong(t, owner.Config{}, share, 0, 0, requests)[0]))
	}
	return least
}

func quotas(share int64) map[string]owner.Config {
	quota := proto.Quota{RAMBytes: share * proto.PageBytes}
	return map[string]owner.Config{
		"named":          {Quotas: map[proto.Tenant]proto.Quota{{1}: quota, {2}: quota, {9}: quota}},
		"default":        {DefaultQuota: quota},
		"only the flood": {Quotas: map[proto.Tenant]proto.Quota{{9}: quota}},
		"none":           {},
	}
}

func TestQuotasKeepAFloodFromOthers(t *testing.T) {
	const share, requests = 500, 1000
	configs := quotas(share)
	delete(configs, "only the flood")             // That promises the others nothing against each other.
	configs["none"] = owner.Config{Policy: "lru"} // The default policy partly sees through this flood.
	for name, config := range configs {
		kept := isolation(t, config, share, 0, workload.Agents(1, requests, 8, 100), workload.Documents(2, requests, 100, 40))
		if t.Logf("%s: %.3f", name, kept); kept >= 0.95 == (name == "none") {
			t.Errorf("with quotas for %s, the others keep %.3f of their hits", name, kept)
		}
	}
}

func TestAFloodWithAQuotaTeachesThePolicyNothingAboutOthers(t *testing.T) {
	const share = 5000
	requests := conversations(t, 12000)[6000:9000]
	beside := hitsAmong(t, quotas(share)["only the flood"], 2*share, 100, 0, requests)[0]
	if alone := hitsAmong(t, owner.Config{}, share, 0, 0, requests)[0]; beside < alone {
		t.Errorf("%d hits beside the flood, and %d alone in the room that it leaves", beside, alone)
	}
}

// BenchmarkIsolation gives each half of the conversation trace to a tenant.
func BenchmarkIsolation(b *testing.B) {
	all := conversations(b, 12000)
	for _, share := range []int64{1000, 5000, 10000} {
		for name, config := range quotas(share) {
			b.Run(fmt.Sprintf("%d/%s", share, name), func(b *testing.B) {
				for b.Loop() {
					b.ReportMetric(isolation(b, config, share, 0, all[:6000], all[6000:]), "kept")
				}
			})
		}
		b.Run(fmt.Sprintf("%d/default after a crowd", share), func(b *testing.B) {
			for b.Loop() {
				b.ReportMetric(isolation(b, quotas(share)["default"], share, 100, all[:6000], all[6000:]), "kept")
			}
		})
	}
}
