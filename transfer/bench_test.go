package transfer_test

import (
	"bytes"
	"context"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// BenchmarkSmallPut shows what a request costs beside its bytes.
func BenchmarkSmallPut(b *testing.B) {
	for _, path := range []transfer.Path{transfer.InProcess, transfer.TCP} {
		b.Run(string(path), func(b *testing.B) {
			ctx, agent := context.Background(), newAgent(b, transfer.Options{})
			from, to := []byte("8 bytes."), make([]byte, 8)
			endpoint, local, remote := connect(b, agent, agent.Address(), path), register(b, agent, from), register(b, agent, to)
			b.ReportAllocs()
			for b.Loop() {
				testutil.Check(b, endpoint.Put(ctx, local, remote, transfer.PostOptions{}).Wait(ctx))
			}
			if !bytes.Equal(from, to) {
				b.Fatalf("%q arrived", to)
			}
		})
	}
}
