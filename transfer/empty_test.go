package transfer_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

func TestRegionsOfNoBytes(t *testing.T) {
	dev, file := devicetest.Open(t, "host"), testutil.Must(os.Create(filepath.Join(t.TempDir(), "empty")))(t)
	defer file.Close()
	agent, ctx, must := newAgent(t, transfer.Options{}), t.Context(), testutil.Must[*transfer.Region]
	word, memory := register(t, agent, make([]byte, 8)), testutil.Must(dev.Alloc(device.Local, 8))(t)
	for _, region := range []*transfer.Region{
		must(agent.RegisterBytes(nil, transfer.ReadWrite))(t),
		must(agent.Register(testutil.Must(memory.Slice(8, 0))(t), transfer.ReadWrite))(t),
		must(agent.RegisterFile(file, transfer.ReadWrite))(t),
		must(agent.Alloc(ctx, 0, transfer.ReadWrite))(t),
		must(agent.AllocOn(ctx, dev, device.Pinned, 0, transfer.ReadWrite))(t),
	} {
		key := testutil.Must(transfer.ParseKey(region.Key().String()))(t)
		testutil.Equal(t, "the key's size", key.Size(), 0)
		for _, path := range []transfer.Path{"", transfer.SharedMemory, transfer.TCP} {
			endpoint, nothing := connect(t, agent, agent.Address(), path), key.Span(0, 0)
			testutil.Check(t, endpoint.Put(ctx, nothing, nothing, transfer.PostOptions{Notify: []byte("empty")}).Wait(ctx))
			testutil.Equal(t, "the notification", string(testutil.Must(agent.Receive(ctx))(t).Data), "empty")
			testutil.Check(t, endpoint.Get(ctx, nothing, nothing, transfer.PostOptions{}).Wait(ctx))
			testutil.Must(endpoint.Prepare(ctx, []transfer.Span{word}, []transfer.Span{nothing}))(t)
			testutil.WantError(t, endpoint.Put(ctx, word, key.Span(0, 8), transfer.PostOptions{}).Wait(ctx), transfer.ErrInvalid, "a region of 0 bytes")
		}
		testutil.Check(t, region.Close(ctx))
	}
}
