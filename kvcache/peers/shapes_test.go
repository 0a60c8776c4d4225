package peers

import (
	"context"
	"log/slog"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/shapetest"
	"github.com/telpher-io/telpher/kvcache"
)

func openCache(t *testing.T, static ...string) (cache *kvcache.Cache, hostPort string) {
	backend := tier.NewBackend(tier.Plugin{Kind: proto.Peer, ReadOnly: true, Open: func(ctx context.Context, env tier.Env) (tier.Tier, error) {
		n := testutil.Must(open(ctx, options(static...), env))(t)
		hostPort = strings.TrimPrefix(n.network.Address().String(), "telpher://")
		return n, nil
	}})
	cache = testutil.Must(kvcache.Open(t.Context(), kvcache.Options{RAMBytes: 4 << 20, Backends: []kvcache.Backend{backend}, Logger: slog.New(slog.DiscardHandler)}))(t)
	t.Cleanup(func() { testutil.Check(t, cache.Close(context.Background())) })
	return cache, hostPort
}

func TestOtherShapesLoadSharesFromSeveralPeers(t *testing.T) {
	first, firstAddress := openCache(t, nobody(t))
	second, secondAddress := openCache(t, nobody(t))
	shapetest.Run(t, [2]*kvcache.Cache{first, second}, func() *kvcache.Cache {
		cache, _ := openCache(t, firstAddress, secondAddress)
		return cache
	}, kvcache.Peer)
}
