package peers

import (
	"context"
	"crypto/rand"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// BenchmarkReadBesideGets takes turns at reading parts from a peer in cleartext, and at plain gets of the same memory.
// It has no device, so it shows what loans and checksums cost. On a busy machine, go by the processor time.
func BenchmarkReadBesideGets(b *testing.B) {
	const parts, size = 16, 32 << 20
	start := func(ramBytes int64, static string) (n *node, client *owner.Client) {
		opts := options(static)
		opts.Agent.Cleartext = true
		backend := tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(ctx context.Context, env tier.Env) (_ tier.Tier, err error) {
			n, err = open(ctx, opts, env)
			return n, err
		}})
		o := testutil.Must(owner.Open(b.Context(), owner.Config{RAMBytes: ramBytes, Backends: []tier.Backend{backend}}))(b)
		b.Cleanup(func() { testutil.Check(b, o.Close(context.Background())) })
		n.env.Arena.WarmAll(b.Context())
		return n, o.Connect()
	}
	lender, client := start(4*parts*size, nobody(b))
	asker, _ := start(parts*size, strings.TrimPrefix(lender.network.Address().String(), "telpher://"))
	var plain [2]agentNetwork
	for i := range plain {
		plain[i] = agentNetwork{testutil.Must(transfer.NewAgent(transfer.Options{Cleartext: true}))(b), transfer.TCP}
		defer plain[i].Close(b.Context())
	}
	whole := func(end int, memory []byte) transfer.Span {
		return testutil.Must(plain[end].expose(memory))(b).Span(0, size)
	}
	var stored [parts]proto.Part
	var reads [parts]tier.Memory
	var gets [parts][]run
	for i := range parts {
		stored[i] = newPart()
		granted := make(chan proto.Grant, 1)
		request := proto.Request{Lease: uint64(i + 1), Part: stored[i], Bytes: size}
		testutil.Check(b, client.Begin(proto.Batch{Store: true, Wait: true, Requests: []proto.Request{request}}, func(g proto.Grant) { granted <- g }))
		extent, into := (<-granted).Extents[0], arena.Extent{Offset: int64(i) * size, Size: size}
		rand.Read(client.Arena().Slice(extent))
		testutil.Check(b, client.End(b.Context(), []proto.Ending{{Lease: request.Lease, Moved: true}}))
		reads[i] = tier.Memory{Extents: []arena.Extent{into}, Buffers: [][]byte{asker.env.Arena.Slice(into)}, Progress: func() {}}
		gets[i] = []run{{whole(0, reads[i].Buffers[0]), whole(1, client.Arena().Slice(extent))}}
	}
	from := testutil.Must(plain[0].dial(b.Context(), plain[1].Address()))(b)
	ways := [2]func(int) error{
		func(i int) error { return testutil.ErrOf(asker.Read(b.Context(), stored[i], size, reads[i])) },
		func(i int) error { return from.get(b.Context(), gets[i]) },
	}
	var wall, busy [2]time.Duration
	for b.Loop() {
		for way, move := range ways {
			began, used := time.Now(), processorTime(b)
			var all errgroup.Group
			for i := range parts {
				all.Go(func() error { return move(i) })
			}
			testutil.Check(b, all.Wait())
			wall[way], busy[way] = wall[way]+time.Since(began), busy[way]+processorTime(b)-used
		}
	}
	b.ReportMetric(float64(b.N*parts*size)/float64(wall[0]), "GB/s")
	b.ReportMetric(float64(wall[1])/float64(wall[0]), "of-gets")
	b.ReportMetric(float64(busy[1])/float64(busy[0]), "of-gets-by-processor-time")
}

func processorTime(b *testing.B) time.Duration {
	var usage syscall.Rusage
	testutil.Check(b, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}
