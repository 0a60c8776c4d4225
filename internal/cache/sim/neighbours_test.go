package sim

import (
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

// stopWithLeases has a client ask for everything at once, and stops it before it can move a byte.
func (s site) stopWithLeases(jobs ...job) {
	for _, j := range jobs {
		j.windowBytes = largeDiskBytes
		s.begin(j)
	}
	s.client.session().toClient.link = &link{latency: time.Second}
	s.sleep(50 * time.Millisecond)
	s.client.stop()
}

func TestAStoppedClientWithFiveStores(t *testing.T) {
	for _, wait := range []bool{false, true} {
		play(t, func(s scene) {
			const part = 4 * MiB
			a, own := s.open(owner.Config{RAMBytes: 4 * part}, newDisk()), sized(1, 3, part)
			a.keep(own)
			var stores []job
			for name := range 5 {
				stores = append(stores, job{store: true, wait: wait, parts: sized(10+name, 1, part).parts()})
			}
			a.reopen().neighbour().stopWithLeases(stores...)

			wantPrompt(t, "a load from disk", a.try(job{parts: own.parts()}))
			wantPrompt(t, "a store with Wait", a.try(job{store: true, wait: true, parts: sized(3, 3, part).parts()}))
			testutil.Check(t, a.flush())
			wantPrompt(t, "a store without Wait", a.try(job{store: true, parts: sized(2, 3, part).parts()}))
			wantPrompt(t, "a store of the stopped client's own chunk", a.try(stores[0]))
			s.sleep(time.Minute)
			testutil.Check(t, a.run.owner.Ready())
		})
	}
}

func TestAStoreThatWasPassedOverStillCounts(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{}, newDisk()), chunks(1, 1)
		slow := a.neighbour()
		slow.stopWithLeases(job{store: true, parts: p.parts()})
		miss := a.try(job{parts: p.parts()})[0]
		testutil.WantError(t, miss.err, proto.ErrNotFound)
		testutil.Equal(t, "the load has waited only a moment", miss.waited < promptly, true)
		slow.client.proceed()
		a.soon(5*time.Second, "the slow store and its file", func() bool { return a.stats().WrittenBytes == chunkBytes })
		a.load(p, proto.RAM)
	})
}

func TestErasureReachesAStoreThatWasPassedOver(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{}), chunks(1, 1)
		slow := a.neighbour()
		slow.stopWithLeases(job{store: true, parts: p.parts()})
		a.try(job{parts: p.parts()})
		testutil.Check(t, a.forget())
		slow.client.proceed()
		a.soon(5*time.Second, "the slow store's end", func() bool { return a.stats().StoredBytes == chunkBytes })
		testutil.Equal(t, "tiers", a.tiers(p), "n")
	})
}

func TestNotReadyWhileStoppedClientsHaveTheArena(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{RAMBytes: 2 * MiB})
		first, second := a.neighbour(), a.neighbour()
		first.stopWithLeases(job{store: true, parts: sized(1, 1, MiB).parts()})
		s.sleep(3 * time.Second)
		testutil.Check(t, a.run.owner.Ready())
		second.stopWithLeases(job{store: true, parts: sized(2, 1, MiB).parts()})
		began := s.now
		testutil.WantError(t, firstError(a.try(job{store: true, parts: chunks(3, 8).parts()})), proto.ErrDropped)
		testutil.Equal(t, "a store without Wait has ended within 2 s", s.now-began <= 2*time.Second, true)
		testutil.WantError(t, a.run.owner.Ready(), proto.ErrUnavailable, "stalled", "2.0 MiB")
		first.client.kill()
		a.soon(2*time.Second, "readiness", func() bool { return a.run.owner.Ready() == nil })
	})
}

func TestAHolderOfAHundredChunks(t *testing.T) {
	for _, name := range policy.Names() {
		play(t, func(s scene) {
			const part = 256 * KiB
			a, own := s.open(owner.Config{RAMBytes: 16 * part, CapacityBytes: 64 * part, Policy: name}, newDisk()), sized(1, 8, part)
			a.keep(own)
			holder := a.neighbour()
			for name := range 100 {
				p := sized(10+name, 1, part)
				holder.keep(p)
				holder.hold(p)
				if name%10 == 0 {
					a.lookup(own.query()) // The other holds nothing, and only uses its chunks now and then.
				}
			}
			testutil.Equal(t, "the holder has met its limit", a.stats().CutHolds >= 100-40, true)
			wantPrompt(t, "a load from disk", a.try(job{parts: own.parts()}))
			wantPrompt(t, "a store", a.try(job{store: true, parts: sized(2, 8, part).parts()}))
			testutil.Check(t, a.flush())
			testutil.Equal(t, "the holder's oldest hold stands", holder.tiers(sized(10, 1, part)), "d")
			testutil.Equal(t, "the log tells", a.logged("held more than its share"), true)
		})
	}
}

// As vLLM's scheduler does, for workers that are other clients.
func TestHoldsOnBehalfOfOthers(t *testing.T) {
	play(t, func(s scene) {
		worker, prefix := s.open(owner.Config{RAMBytes: 4 * chunkBytes, CapacityBytes: 100 * chunkBytes}, newDisk()), chunks(1, 40)
		worker.keep(prefix)
		scheduler := worker.neighbour()
		for range 10 {
			scheduler.hold(prefix) // Requests share a prefix, which counts once.
		}
		for name := range 30 {
			worker.keep(chunks(2+name, 10))
		}
		worker.load(prefix, proto.Disk)
		testutil.Equal(t, "holds that were cut", worker.stats().CutHolds, 0)
	})
}

func TestALoneClientGetsTwoWholeWindows(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{RAMBytes: 64 * chunkBytes})
		a.store(chunks(1, 16))
		a.stopWithLeases(job{parts: chunks(1, 16).parts()}, job{store: true, parts: chunks(2, 17).parts()})
		testutil.Equal(t, "parts that wait, of 33", a.stats().QueuedLoads+a.stats().QueuedStores, 1)
	})
}

// mischief is what one client may do to a host whose disk moves 64 KiB in 2 ms.
var mischief = map[string]func(rogue site, old prompt){
	"stops amid stores": func(rogue site, _ prompt) {
		rogue.stopWithLeases(job{store: true, wait: rogue.oneIn(2), parts: chunks(20, 200).parts()})
	},
	"stops amid loads": func(rogue site, old prompt) { rogue.stopWithLeases(job{parts: old.parts()}) },
	"stops amid the other's stores": func(rogue site, _ prompt) {
		rogue.stopWithLeases(job{store: true, parts: chunks(2, 4).parts()}, job{store: true, parts: chunks(2, 4).parts()})
	},
	"stops, and its socket closes": func(rogue site, _ prompt) {
		rogue.stopWithLeases(job{store: true, parts: chunks(20, 200).parts()})
		rogue.client.disconnect()
	},
	"waits for the whole arena": func(rogue site, _ prompt) {
		rogue.stopWithLeases(job{store: true, wait: true, parts: slices.Concat(chunks(20, 1).parts(), sized(21, 1, 4*MiB).parts())})
	},
	"holds everything, and stops": func(rogue site, old prompt) {
		rogue.hold(old)
		rogue.try(job{store: true, parts: chunks(20, 64).parts()})
		rogue.hold(chunks(20, 64))
		rogue.stopWithLeases(job{store: true, parts: chunks(21, 200).parts()})
	},
	"floods with loads": func(rogue site, old prompt) {
		rogue.begin(job{parts: slices.Repeat(old.parts(), 4), windowBytes: largeDiskBytes})
	},
	"floods with stores": func(rogue site, _ prompt) {
		rogue.begin(job{store: true, wait: rogue.oneIn(2), parts: chunks(20, 300).parts(), windowBytes: largeDiskBytes})
	},
}

func TestNoClientDelaysAnother(t *testing.T) {
	t.Parallel()
	for name, misbehave := range mischief {
		t.Run(name, func(t *testing.T) {
			for seed := range uint64(3) {
				playSeed(t, seed, func(s scene) {
					a := s.open(owner.Config{RAMBytes: 4 * MiB, Threads: 1, Policy: policy.Names()[seed%2]}, newDisk())
					own, old := chunks(1, 4), chunks(9, 80)
					a.keep(own)
					a.keep(old)
					a.reopen()
					a.intercept = func(p *process, c *vfs.Call) error {
						p.sleep(2 * time.Millisecond * time.Duration(len(c.Data)) / chunkBytes)
						return nil
					}
					misbehave(a.neighbour(), old)
					s.sleep(s.upTo(promptly))
					wantPrompt(t, "a load from disk", a.try(job{parts: own.parts()}))
					wantPrompt(t, "a store with Wait", a.try(job{store: true, wait: true, parts: chunks(2, 4).parts()}))
					wantPrompt(t, "a store", a.try(job{store: true, parts: chunks(3, 4).parts()}))
					wantPrompt(t, "a load", a.try(job{parts: chunks(3, 4).parts()}))
					testutil.Check(t, a.flush())
				})
			}
		})
	}
}
