package transfer_test

import (
	"context"
	"encoding/binary"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
)

// A heldPut has failed, while a relay still has its bytes.
type heldPut struct {
	relay             transfertest.Relay
	initiator, target *transfer.Agent
	endpoint          *transfer.Endpoint
	word              transfer.Span
}

func newHeldPut(t *testing.T) *heldPut {
	h := &heldPut{target: newAgent(t, transfer.Options{}), initiator: newAgent(t, transfer.Options{})}
	h.relay, h.word = transfertest.NewRelay(t, h.target.Address()), register(t, h.target, make([]byte, 8))
	h.endpoint = connect(t, h.initiator, h.relay.Address, transfer.TCP)
	testutil.Check(t, h.put(t, h.endpoint, 0).Wait(t.Context()))
	stalled := h.relay.Up.StallAfter(0)
	failed := h.put(t, h.endpoint, 1)
	<-stalled
	failed.Cancel()
	testutil.WantError(t, failed.Wait(t.Context()), context.Canceled)
	return h
}

func (h *heldPut) put(t *testing.T, e *transfer.Endpoint, value uint64) *transfer.Request {
	return e.Put(t.Context(), register(t, h.initiator, binary.NativeEndian.AppendUint64(nil, value)), h.word, transfer.PostOptions{})
}

func (h *heldPut) value(t *testing.T, e *transfer.Endpoint) uint64 {
	b := make([]byte, 8)
	testutil.Check(t, e.Get(t.Context(), register(t, h.initiator, b), h.word, transfer.PostOptions{}).Wait(t.Context()))
	return binary.NativeEndian.Uint64(b)
}

func TestALaterWriteWaitsForAFailedPutOfAnotherEndpoint(t *testing.T) {
	for _, path := range []transfer.Path{transfer.TCP, transfer.InProcess} {
		for _, atomic := range []bool{false, true} {
			h := newHeldPut(t)
			other := connect(t, h.initiator, h.target.Address(), path)
			testutil.Equal(t, "what a get finds without waiting", h.value(t, other), 0)
			var later *transfer.Request
			if atomic {
				later = other.FetchAdd(t.Context(), h.word.Key, 0, 1)
			} else {
				later = h.put(t, other, 2)
			}
			time.Sleep(30 * time.Millisecond)
			h.relay.Up.Resume()
			testutil.Check(t, later.Wait(t.Context()))
			// The first endpoint's get follows the failed put on its stream.
			testutil.Equal(t, "the word", h.value(t, h.endpoint), 2)
		}
	}
}

func TestAFailedPutOfAClosedEndpointNeverLands(t *testing.T) {
	h := newHeldPut(t)
	// Behind this, the relay also holds back the end of the control connection.
	testutil.WantError(t, h.endpoint.Notify(t.Context(), nil).Wait(testutil.Within(t, 30*time.Millisecond)), context.DeadlineExceeded)
	testutil.Check(t, h.endpoint.Close())
	other := connect(t, h.initiator, h.target.Address(), transfer.TCP)
	testutil.Check(t, h.put(t, other, 2).Wait(t.Context()))
	h.relay.Up.Resume()
	time.Sleep(50 * time.Millisecond)
	testutil.Equal(t, "the word", h.value(t, other), 2)
}

func TestAFailedPutHoldsUpNoOtherPeer(t *testing.T) {
	h, third := newHeldPut(t), newAgent(t, transfer.Options{})
	defer h.relay.Up.Resume()
	h.word = register(t, third, make([]byte, 8))
	testutil.Check(t, h.put(t, connect(t, h.initiator, third.Address(), transfer.TCP), 2).Wait(t.Context()))
}
