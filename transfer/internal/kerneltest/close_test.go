package kerneltest

import (
	"cmp"
	"math/rand/v2"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/ring"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
)

// A peer that closes its agent revokes what is mapped before it disconnects.
func TestClosingEitherEndOfTheConnectionReachesAHostKernel(t *testing.T) {
	for w, afterPeer := range map[way]ring.Status{direct: ring.Stale, nearDirect: ring.Stale, proxy: ring.Unreachable} {
		t.Run(w.name, func(t *testing.T) {
			s := newRig(t, Config{Driver: "host"}, w).newScene(t, levels[0], false)
			testutil.Check(t, s.endpoint.Close())
			s.expectEnd(t, ring.Closed)

			s = newRig(t, Config{Driver: "host"}, w).newScene(t, levels[0], true)
			s.ask(t, "Close", struct{}{}, nil)
			s.expectEnd(t, afterPeer)
		})
	}
}

func TestALostConnectionIsFinalAndTheNextRequestConnectsAgain(t *testing.T) {
	for _, w := range []way{direct, proxy} {
		t.Run(w.name, func(t *testing.T) {
			r := newRig(t, Config{Driver: "host"}, w)
			relay := transfertest.NewRelay(t, r.address)
			r.endpoint = testutil.Must(r.agent.Connect(t.Context(), relay.Address, transfer.EndpointOptions{Path: w.path}))(t)
			s := r.newScene(t, levels[0], false)
			relay.Sever()
			s.expectEnd(t, ring.Unreachable)

			local, remote := r.local(t, open(64)), r.remote(t, open(64))
			r.scramble(t, rand.NewChaCha8([32]byte{}), local)
			_, handle := r.prepare(t, local.whole(), remote.whole(), nil, transfer.KernelOptions{})
			r.expect(t, launch{handle: s.handle, level: levels[0], steps: []step{{call: put}}}, ring.Unreachable)
			r.expect(t, launch{handle: handle, level: levels[0], steps: []step{{call: put}, {call: flush}}})
			copy(remote.want, local.want)
			r.verify(t, remote)
			testutil.Check(t, r.endpoint.Close())
		})
	}
}

func TestNoByteLandsAfterClose(t *testing.T) {
	const size = 4 << 20
	for _, w := range []way{nearDirect, nearProxy} {
		t.Run(w.name, func(t *testing.T) {
			r := newRig(t, Config{Driver: "host"}, w)
			remote := r.remote(t, open(size))
			r.scramble(t, rand.NewChaCha8([32]byte{}), remote)
			for round := range 8 {
				memory := testutil.Must(r.device.Alloc(device.Local, size))(t)
				region := testutil.Must(r.agent.Register(memory, transfer.LocalOnly))(t)
				request, handle := r.prepare(t, []transfer.Span{region.Span(0, size)}, remote.whole(), nil, transfer.KernelOptions{RingCommands: 2})
				l := launch{handle: handle, level: levels[0], repeat: patience, steps: []step{{call: get}}}
				r.start(t, l)
				testutil.Eventually(t, "running", func() bool { return r.begun() > 5 })
				if round%2 == 0 {
					testutil.Check(t, request.Close(t.Context()))
				} else {
					testutil.Check(t, region.Close(t.Context()))
				}
				clear(memory.Bytes())
				if got := r.finish(t, l); got[0] != ring.Closed {
					t.Errorf("the kernel ended with %v", got)
				}
				testutil.Check(t, cmp.Or(request.Close(t.Context()), region.Close(t.Context())))
				for at, word := range view[uint64](memory.Bytes()) {
					if word != 0 {
						t.Fatalf("round %d: byte %d was written after Close", round, 8*at)
					}
				}
			}
		})
	}
}
