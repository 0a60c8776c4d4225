package peers

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAnErasureReachesAPeerThatWasAway(t *testing.T) {
	gone, kept, data := newPart(), newPart(), []byte{1}
	gone.Shelf.Tenant, gone.Shelf.Namespace, kept.Shelf.Tenant = proto.TenantOf("alice"), proto.Namespace{7}, proto.TenantOf("bob")
	ownDir, theirDir, alone := t.TempDir(), t.TempDir(), options(nobody(t))
	away := newHost(t, alone, ownDir)
	away.store(gone, data)
	away.store(kept, data)
	away.stop()

	erase := func(h *host, what proto.Erasure) {
		testutil.Must(h.client.Forget(t.Context(), what))(t)
		h.stop()
	}
	erase(newHost(t, alone, theirDir), proto.Erasure{Selection: proto.Selection{Tenant: &gone.Shelf.Tenant, Stems: []proto.Stem{gone.Shelf.Namespace.Stem()}}})
	// These were not meant for any peer.
	erase(newHost(t, alone, theirDir), proto.Erasure{Everything: true, Reach: proto.OwnTiers})
	standalone := testutil.Must(owner.Open(t.Context(), owner.Config{RAMBytes: ramBytes, Dirs: []string{theirDir}}))(t)
	testutil.Must(standalone.Forget(t.Context(), proto.Erasure{Everything: true}))(t)
	testutil.Check(t, standalone.Close(t.Context()))

	group := options(nobody(t), newHost(t, alone, theirDir).hostPort())
	back := newHost(t, group, ownDir)
	testutil.WantError(t, testutil.ErrOf(back.load(gone, data)), proto.ErrNotFound)
	back.wantLoad(kept, data, proto.Disk)
	back.store(gone, data)
	back.stop()
	newHost(t, group, ownDir).wantLoad(gone, data, proto.Disk)
}

func TestAnErasureReachesAPeerThatWasCutOff(t *testing.T) {
	for _, hosts := range []int{3, 12} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, hosts, 16, 0)
			asker, reached, cutOff := w.machines[0], w.machines[1], w.machines[2]
			cutOff.store(keyOf(1))
			cutOff.deaf.Store(true)
			// More than a page of tombstones, with the one that counts last.
			testutil.Must(asker.client.Forget(t.Context(), proto.Erasure{Everything: true}))(t)
			stems := make([]proto.Stem, tombstonesPerPage+1)
			for i := range stems {
				stems[i] = proto.Stem{1, byte(i), byte(i >> 8)}
			}
			testutil.Must(asker.client.Forget(t.Context(), proto.Erasure{Selection: proto.Selection{Stems: stems}}))(t)
			time.Sleep(time.Second)
			asker.store(keyOf(2))
			reached.store(keyOf(3))
			testutil.Equal(t, "chunks while it is cut off", cutOff.owner.Stats().Chunks, 1)
			cutOff.deaf.Store(false)
			time.Sleep(time.Minute)
			testutil.Equal(t, "its chunks", cutOff.owner.Stats().Chunks, 0)
			testutil.Equal(t, "chunks that were stored afterwards", asker.owner.Stats().Chunks+reached.owner.Stats().Chunks, 2)
		})
	}
}

// The others were all away, so only one host knows, which may be nobody's first choice.
func TestAnErasureSpreadsFromAnyOneHost(t *testing.T) {
	const hosts = 16
	for asker := range 4 {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, hosts, 16, 0)
			for i, m := range w.machines {
				m.store(keyOf(uint64(i + 1)))
				m.deaf.Store(i != asker)
			}
			testutil.Must(w.machines[asker].client.Forget(t.Context(), proto.Erasure{Everything: true}))(t)
			for _, m := range w.machines {
				m.deaf.Store(false)
			}
			time.Sleep(5 * time.Minute)
			for i, m := range w.machines {
				testutil.Equal(t, fmt.Sprintf("chunks of host %d after an erasure on %d", i, asker), m.owner.Stats().Chunks, 0)
			}
		})
	}
}
