package transfer_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	areas "github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A counting path moves nothing, and adds up the bytes that it is asked to.
type counting struct {
	lapsing
	bytes *int64
}

type countingLink struct {
	lapsingLink
	bytes *int64
}

type countingPlan struct{}

func (c counting) Link(transport.Peer) transport.Link { return countingLink{bytes: c.bytes} }

func (countingLink) Attach(context.Context, areas.Description, []byte) (transport.Remote, error) {
	return countingPlan{}, nil
}

func (countingLink) Carries(*areas.Area, transport.Remote) error { return nil }

func (c countingLink) Plan(list *transport.List, _ bool) (transport.Plan, error) {
	*c.bytes += list.Bytes
	return countingPlan{}, nil
}

func (countingPlan) Start(_ context.Context, _ transport.Direction, done func(error)) { done(nil) }
func (countingPlan) Mapped() *areas.Area                                              { return nil }
func (countingPlan) Close()                                                           {}

// BenchmarkPostByIndex times the way from random indices to a path's pieces.
func BenchmarkPostByIndex(b *testing.B) {
	const descriptors = 100_000
	for _, regions := range []int{1, 80} {
		b.Run(fmt.Sprint("regions=", regions), func(b *testing.B) {
			path := counting{bytes: new(int64)}
			plugin := transport.Plug(func(transport.Env) (transport.Transport, error) { return path, nil })
			ctx, agent := context.Background(), newAgent(b, transfer.Options{Transports: []transfer.Transport{plugin}})
			var spans []transfer.Span
			for range regions {
				spans = append(spans, register(b, agent, make([]byte, descriptors/regions)).Key.Span(0, 1).Strided(descriptors/regions, 1))
			}
			list := testutil.Must(connect(b, agent, agent.Address(), transfer.Path(path.Name())).Prepare(ctx, spans, spans))(b)
			random := rand.New(rand.NewPCG(1, 2))
			chosen := transfer.Selection{Local: random.Perm(descriptors), Remote: random.Perm(descriptors)}
			*path.bytes = 0
			b.ReportAllocs()
			for b.Loop() {
				testutil.Check(b, list.Put(ctx, chosen, transfer.PostOptions{}).Wait(ctx))
			}
			if *path.bytes != int64(b.N)*descriptors {
				b.Fatalf("%d posts came to %d bytes", b.N, *path.bytes)
			}
		})
	}
}
