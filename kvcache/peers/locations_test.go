package peers

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// scene runs a script in a group that keeps locations, and has more hosts than zones.
func scene(t *testing.T, script func(*world)) {
	synctest.Test(t, func(t *testing.T) { script(newWorld(t, 60, 256, 0)) })
}

// keeperOf returns the host that keeps the locations of a key.
func (w *world) keeperOf(key proto.Key) int {
	place, c := w.machines[0].placement.Load(), chunkIDOf(simulatedShelf, key)
	return slices.IndexFunc(w.everyone(), func(host int) bool {
		return hostIDOf(nameOf(host)) == place.current.keeperIn(place.current.zoneOf(c), c)
	})
}

// stored has host 0 store a prompt whose first keepers are other hosts than the first two, and than each other.
func (w *world) stored() (prompt []proto.Key, firstKeeper int) {
	for first := 0; firstKeeper < 2 || firstKeeper == w.keeperOf(prompt[1]); first++ {
		prompt = chain(first, 200)
		firstKeeper = w.keeperOf(prompt[0])
	}
	w.machines[0].store(prompt...)
	time.Sleep(time.Second)
	return prompt, firstKeeper
}

func (n *node) forgetRecentHolders() {
	n.holders.mu.Lock()
	defer n.holders.mu.Unlock()
	n.holders.recent = nil
}

// findable counts the keys that host 1 finds when it asks for each alone, so that nobody can stand in for its keeper.
func (w *world) findable(keys []proto.Key) (count int) {
	for _, key := range keys {
		w.machines[1].forgetRecentHolders()
		count += len(w.machines[1].lookUp(false, key))
	}
	return count
}

func TestLocationsFollowTheMembers(t *testing.T) {
	scene(t, func(w *world) {
		prompt, _ := w.stored()
		testutil.Equal(w, "at first", w.findable(prompt), len(prompt))
		half := w.everyone()[30:]
		for _, change := range []struct {
			name string
			make func()
		}{
			{"restarts at the same addresses", func() { w.kill(half...); w.start(half...) }},
			{"departures", func() { w.kill(half...); w.unlist(half...) }},
			{"arrivals", func() { w.start(half...) }},
			{"a group that shrinks to a few", func() { w.kill(w.everyone()[3:]...); w.unlist(w.everyone()[3:]...) }},
			{"a group that grows again", func() { w.start(w.everyone()[3:]...) }},
		} {
			change.make()
			time.Sleep(settlingBeats / 2 * time.Second)
			testutil.Equal(w, "after "+change.name, w.findable(prompt), len(prompt))
		}
	})
}

func TestTheNextKeysKeeperStandsIn(t *testing.T) {
	for name, mishap := range map[string]func(*world, int){
		"dead":            func(w *world, keeper int) { w.kill(keeper) },
		"another release": func(w *world, keeper int) { w.machines[keeper].deaf.Store(true) },
		"just restarted":  func(w *world, keeper int) { w.kill(keeper); w.start(keeper); synctest.Wait() },
	} {
		t.Run(name, func(t *testing.T) {
			scene(t, func(w *world) {
				prompt, keeper := w.stored()
				mishap(w, keeper)
				testutil.Equal(w, "hits", w.machines[1].hits(prompt...), len(prompt))
			})
		})
	}
}

// A decode engine looks for each chunk as it is stored, so the last has no next key.
func TestAHandOverOutlastsTheLastChunksKeeper(t *testing.T) {
	scene(t, func(w *world) {
		prompt, _ := w.stored()
		testutil.Equal(w, "hits", w.machines[1].hits(prompt...), len(prompt))
		later := chain(1000, 20)
		last := later[slices.IndexFunc(later, func(key proto.Key) bool { return w.keeperOf(key) > 1 })]
		w.kill(w.keeperOf(last))
		w.machines[0].store(last)
		testutil.Equal(w, "hits of the last chunk", w.machines[1].hits(last), 1)
	})
}

func TestNoticesGoRoundARelayOfAnotherRelease(t *testing.T) {
	scene(t, func(w *world) {
		others := w.everyone()[30:]
		w.kill(w.everyone()...)
		w.start(others...)
		for _, host := range others {
			w.machines[host].deaf.Store(true)
		}
		w.start(w.everyone()[:30]...)
		keys := slices.DeleteFunc(chain(0, 200), func(key proto.Key) bool { return slices.Contains(others, w.keeperOf(key)) })
		w.machines[0].store(keys...)
		time.Sleep(time.Minute)
		w.findable(keys) // The asker's side finds out who is down.
		testutil.Equal(w, "found", w.findable(keys), len(keys))
	})
}

func TestLostLocationsComeBackAndStaleOnesGo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 10, 256, 0)
		prompt, keeper := w.stored()
		table, c := &w.machines[keeper].locations, chunkIDOf(simulatedShelf, prompt[0])
		table.note(notice{Chunk: c, Holder: w.machines[0].self, Gone: true})
		table.note(notice{Chunk: c, Holder: w.machines[keeper].self})
		testutil.Equal(t, "found with a stale location", w.findable(prompt[:1]), 0)
		time.Sleep((2*generationBeats + 1) * time.Second)
		holders := func() []hostID { return table.leads(c, func(hostID) bool { return true }) }
		testutil.Equal(t, "the holders", fmt.Sprint(holders()), fmt.Sprint([]hostID{w.machines[0].self}))
		w.machines[0].store(chain(1000, 256)...)
		time.Sleep((2*goneBeats + 1) * time.Second)
		testutil.Equal(t, "holders after an eviction", len(holders()), 0)
	})
}

func TestEachKeyIsFoundForItself(t *testing.T) {
	scene(t, func(w *world) {
		keys, want := chain(0, 100), make([]proto.Tier, 100)
		for i := 1; i < len(keys); i += 3 {
			w.machines[1+i%40].store(keys[i])
			want[i] = proto.Peer
		}
		time.Sleep(time.Second)
		if got := w.machines[0].lookUp(true, keys...); !slices.Equal(got, want) {
			w.Errorf("the tiers are %v", got)
		}
	})
}

func TestAPrefixThatEveryoneWantsIsLentByAllWhoHaveIt(t *testing.T) {
	const holders = 10
	scene(t, func(w *world) {
		prompt := chain(0, 4)
		for _, m := range w.machines[:holders] {
			m.store(prompt...)
		}
		time.Sleep(time.Second)
		var crowd sync.WaitGroup
		for _, m := range w.machines[holders:] {
			crowd.Go(func() { testutil.Equal(w, "hits", m.hits(prompt...), len(prompt)) })
		}
		crowd.Wait()
		for _, m := range w.machines[:holders] {
			if even := (len(w.machines) - holders) * len(prompt) / holders; m.loans < even/2 || m.loans > 2*even {
				w.Errorf("%s has lent %d chunks, where %d are its share", m.name, m.loans, even)
			}
		}
	})
}

func TestRecordsCrossTheZones(t *testing.T) {
	scene(t, func(w *world) {
		const engines = 20
		for i, m := range w.machines[:engines] {
			testutil.Check(w, m.client.Announce(w.Context(), proto.Record{Split: fmt.Sprint(i / 2)}))
		}
		for _, m := range w.machines[:engines] {
			testutil.Equal(w, "splits", len(testutil.Must(m.client.Records(w.Context(), proto.Stem{}))(w).List), engines/2)
		}
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, m := range w.machines[:engines] {
			if m.mostOpen > len(w.machines)*3/4 {
				w.Errorf("%s has had %d links", m.name, m.mostOpen)
			}
		}
	})
}

// The other decode engine of its zone has the record by then, and neither is the prefill engine's contact.
func TestARecordReachesAHostThatWasSilent(t *testing.T) {
	scene(t, func(w *world) {
		prefill := w.machines[0]
		place := prefill.placement.Load()
		var decodes []*machine
		for zone := 0; len(decodes) < 2; zone++ {
			decodes = slices.DeleteFunc(slices.Clone(w.machines), func(m *machine) bool {
				return m.self.zone() != zone || zone == prefill.self.zone() || place.contact(zone).address == m.address
			})
		}
		for _, m := range decodes[:2] {
			testutil.Check(w, m.client.Announce(w.Context(), proto.Record{Split: "decode"}))
		}
		time.Sleep(time.Second)
		decodes[0].deaf.Store(true)
		testutil.Check(w, prefill.client.Announce(w.Context(), proto.Record{Split: "prefill"}))
		time.Sleep(2 * time.Second)
		decodes[0].deaf.Store(false)
		time.Sleep(10 * time.Second)
		testutil.Equal(w, "splits", len(testutil.Must(decodes[0].client.Records(w.Context(), proto.Stem{}))(w).List), 2)
	})
}

func TestPrefetchAndErasureReachEveryHost(t *testing.T) {
	scene(t, func(w *world) {
		for i, m := range w.machines[1:] {
			m.store(keyOf(uint64(i)))
		}
		w.kill(7)
		w.machines[8].deaf.Store(true)
		asker, reachable := w.machines[0], int64(len(w.machines)-3)
		tally := testutil.Must(asker.client.Prefetch(w.Context(), proto.Target{Selection: proto.Selection{Tenant: new(proto.Tenant)}}))(w)
		testutil.Equal(w, "prefetched", tally.Chunks, reachable)
		erased := testutil.Must(asker.client.Forget(w.Context(), proto.Erasure{Everything: true}))(w)
		testutil.Equal(w, "the report", fmt.Sprint(erased.Peers, erased.Chunks, len(erased.Unreached)), fmt.Sprint(reachable, 2*reachable, 2))
		testutil.WantWords(w, strings.Join(erased.Unreached, " "), nameOf(7), nameOf(8))
		time.Sleep((idleBeats + goneBeats*3) * time.Second)
		w.mu.Lock()
		defer w.mu.Unlock()
		if asker.open > 2+mostInformants {
			w.Errorf("%d links are open, where only the two peers that are down are dealt with, and a few for tombstones", asker.open)
		}
	})
}

func TestLinksBeyondTheLimitCloseSoon(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, peers := &node{tuning: tuning{beat: time.Second}}, make([]peer, 2*maxLinks)
		for i := range peers {
			if c := n.links.take(&peers[i]); i > 0 {
				n.links.release(c)
			}
			time.Sleep(time.Millisecond)
		}
		time.Sleep(crowdedBeats * n.beat)
		n.closeIdleLinks([]*peer{&peers[1]})
		testutil.Equal(t, "links", len(n.links.open), maxLinks)
		for i, kept := range map[int]bool{0: true, 1: true, 2: false, len(peers) - 1: true} {
			testutil.Equal(t, fmt.Sprint("whether link ", i, " is kept"), n.links.open[&peers[i]] != nil, kept)
		}
	})
}

func TestAKeepersTableIsBounded(t *testing.T) {
	var table locations
	for h := range hostID(2 * maxHolders) {
		table.note(notice{Holder: h})
	}
	testutil.Equal(t, "holders of one chunk", fmt.Sprint(table.count, len(table.young[0])), fmt.Sprint(maxHolders, maxHolders))
	for c := range chunkID(2) {
		table.count = maxLocations
		table.note(notice{Chunk: 1 + c})
	}
	testutil.Equal(t, "chunks after two full generations", len(table.young)+len(table.old), 2)
}
