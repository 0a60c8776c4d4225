package kvcache_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
	"github.com/telpher-io/telpher/kvcache"
)

// Each round has a new cache on the same directory, so what the last stored, and how it was split, are in files only.
func TestAnySplitLoadsWhatAnyOtherStored(t *testing.T) {
	everywhere(t, func(s *site) {
		random, rounds := rand.New(rand.NewPCG(7, 8)), 12
		if s.device.Info().Driver == "opencl" {
			rounds = 2 // It makes a copy for each row.
		}
		var last request
		for round := range rounds {
			s.openDir(kvcache.Options{NoCompression: round%5 == 4})
			from, to, r := anyShape(random), anyShape(random), anyRequest(random, fmt.Sprint(round))
			s.deploy(hybrid(), from).store(r)
			loader := s.deploy(hybrid(), to)
			for _, r := range []request{r, last} {
				if err := loader.serve(r); err != nil {
					s.Fatalf("round %d, from %+v to %+v: %v", round, from, to, err)
				}
			}
			last = r
		}
	})
}

func TestEveryPairOfSizes(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		var all []*deployment
		for _, ranks := range []int{1, 2, 4, 8} {
			all = append(all, s.deploy(hybrid(), plainShape(ranks)))
		}
		for _, from := range all {
			r := request{keys: prompt(fmt.Sprint(from.ranks), 2), byLayer: from.ranks%4 == 0}
			from.store(r)
			for _, to := range all {
				if err := to.serve(r); err != nil {
					s.Fatalf("from %d ranks to %d: %v", from.ranks, to.ranks, err)
				}
			}
		}
	})
}

func TestASliceCountsAsWhatWasLoadedOfIt(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		r := request{keys: prompt("a", 4)}
		s.deploy(hybrid(), plainShape(1)).store(r)
		testutil.Check(s, s.deploy(hybrid(), plainShape(2, 4)).serve(r))
		stats := s.stats()
		testutil.Equal(s, "the loaded bytes", stats.LoadedBytes, stats.StoredBytes)
		if lost := stats.StoredEncodedBytes - stats.LoadedEncodedBytes; lost < 0 || lost > 4*8 || stats.StoredEncodedBytes == stats.StoredBytes {
			s.Errorf("%+v", stats)
		}
	})
}

func TestTwoSwappedHeadsAreNoticed(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		from, to, r := s.deploy(hybrid(), plainShape(2)), s.deploy(hybrid(), plainShape(4, 3)), request{keys: prompt("a", 1)}
		from.tamper = func(c *rowtest.Chunk) {
			if c.Heads == 8 {
				fifth := slices.Clone(c.Head(3, 4))
				copy(c.Head(3, 4), c.Head(3, 5))
				copy(c.Head(3, 5), fifth)
			}
		}
		from.store(r)
		testutil.WantFailure(s, to.serve(r), "stage 1, rank 2, group 0 holds wrong bytes")
	})
}

// The loader is there first, and so has to hear of the others later.
func TestEachKeyMayComeFromAnotherSplit(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		to, keys := s.deploy(hybrid(), plainShape(2)), prompt("a", 4)
		to.store(request{keys: keys[1:2]})
		testutil.Equal(s, "hits", to.hits(0, keys), 0)
		s.deploy(hybrid(), plainShape(8, 4)).store(request{keys: keys[:1]})
		// A load needs no lookup before it.
		testutil.Check(s, to.tryLoad(request{keys: keys[:2], byLayer: true}))
		s.deploy(hybrid(), plainShape(1)).store(request{keys: keys[2:3]})
		match := testutil.Must(to.hosts[0].Lookup(s.Context(), keys, kvcache.LookupOptions{Hold: time.Minute}))(s)
		testutil.Equal(s, "hits", match.Prefix, 3)
		s.await("one hold", func() bool { return s.stats().Holds == 1 })
		match.Release()
		testutil.Check(s, to.tryLoad(request{keys: keys[:3]}))
		testutil.WantError(s, to.tryLoad(request{keys: keys, byLayer: true}), kvcache.ErrNotFound, keys[3].String())
	})
}

func TestAHostNeedsOnlyTheSharesThatHaveItsRows(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		four, two, r := plainShape(4), plainShape(2), request{keys: prompt("a", 2)}
		four.secondHost, two.secondHost = 2, 1
		from, to, whole := s.deploy(hybrid(), four), s.deploy(hybrid(), two), s.deploy(hybrid(), plainShape(1))
		hits := func() string { return fmt.Sprint(to.hits(0, r.keys), to.hits(1, r.keys), whole.hits(0, r.keys)) }
		from.store(r, from.workers[1:]...)
		testutil.Equal(s, "hits", hits(), "0 2 0")
		testutil.Check(s, to.tryLoad(r, to.workers[1]))
		testutil.WantError(s, whole.tryLoad(r), kvcache.ErrNotFound)
		from.store(r, from.workers[0])
		testutil.Equal(s, "hits", hits(), "2 2 2")
	})
}

// Each host has a cache of its own, and they meet only in a shared directory.
func TestSharesFromSeveralHostsLoadIntoOne(t *testing.T) {
	onHost(t, func(s *site) {
		options, two, r := kvcache.Options{SharedDir: s.dir, SharedCapacityBytes: 64 * MiB}, plainShape(2, 4), request{keys: prompt("a", 3), lastRows: 5}
		two.secondHost = 3
		s.open(options)
		from := s.deploy(hybrid(), two)
		from.store(r, from.workers[:3]...)
		s.open(options)
		from.reattach()
		from.store(r, from.workers[3])
		s.open(options)
		to := s.deploy(hybrid(), plainShape(4))
		// A busy machine may make a lookup miss its deadline.
		s.await("the hits", func() bool { return to.hits(0, r.keys) == 3 })
		testutil.Check(s, to.tryLoad(r))
	})
}

// filesOf returns those of a key's first group.
func (s *site) filesOf(key kvcache.Key, ranks int) []string {
	return testutil.Must(filepath.Glob(filepath.Join(s.dir, "*", "*", fmt.Sprintf("*%s-g0-r*of%d.kv", key, ranks))))(s)
}

func TestALoadGoesOnToAnotherSplitIfAPartHasGone(t *testing.T) {
	onHost(t, func(s *site) {
		s.openDir(kvcache.Options{})
		r := request{keys: prompt("a", 2), byLayer: true, lastRows: 17}
		s.deploy(hybrid(), plainShape(2)).store(r)
		s.deploy(hybrid(), plainShape(4)).store(r)
		s.openDir(kvcache.Options{})
		header := testutil.Must(format.Decode(testutil.Must(os.ReadFile(s.filesOf(r.keys[1], 2)[0]))(s)))(s)
		testutil.Equal(s, "the header's tokens", header.Form.Tokens, 17)

		// Whichever split is asked first, it lacks a part of one chunk.
		testutil.Check(s, os.Remove(s.filesOf(r.keys[0], 2)[1]))
		testutil.Check(s, os.Remove(s.filesOf(r.keys[1], 4)[2]))
		testutil.Check(s, s.deploy(hybrid(), plainShape(1)).serve(r))
		testutil.Equal(s, "a part was missed", s.stats().MissingParts > 0, true)
	})
}

// The arena has room for two of the stored parts, and eight ranks want a slice of each.
func TestRanksLoadSlicesOfMorePartsThanTheArenaHolds(t *testing.T) {
	onHost(t, func(s *site) {
		s.openDir(kvcache.Options{RAMBytes: 1 * MiB})
		id, r := hybrid(), request{keys: prompt("a", deployedChunks)}
		id.Groups = []kvcache.Group{{Layers: []int{0, 1}, Heads: 8, RowBytes: 512, ChunkRows: 48}}
		s.deploy(id, plainShape(1)).store(r)
		s.flush()
		to, errs := s.deploy(id, plainShape(8)), make(chan error)
		for i := range to.workers {
			own := *to
			own.random = rand.New(rand.NewPCG(1, uint64(i)))
			if s.served {
				own.site = &site{T: s.T, device: s.device, cache: testutil.Must(kvcache.Open(s.Context(), kvcache.Options{Server: s.server.Socket}))(s)}
				defer own.cache.Close(context.Background())
				to.workers[i].Worker = testutil.Must(testutil.Must(own.cache.Namespace(to.identity))(s).Attach(to.workers[i].layout))(s)
			}
			go func() { errs <- own.tryLoad(request{keys: r.keys, byLayer: i%2 == 0}, to.workers[i]) }()
		}
		for range to.workers {
			if err := <-errs; err != nil {
				s.Error(err)
			}
		}
	})
}

func TestAFalseRecordCostsOnlyAMiss(t *testing.T) {
	served(t, func(s *site) {
		s.open(kvcache.Options{})
		r := request{keys: prompt("a", 1)}
		s.deploy(hybrid(), plainShape(2)).store(r)
		to, other := s.deploy(hybrid(), plainShape(1)), s.server.Owner.Connect()
		defer other.Close()
		digest := testutil.Must(other.Identities(s.Context(), 0))(s)[0].Digest
		for _, text := range []string{"", "[", `{"ranks":3}`, `{"ranks":0}`, `{"ranks":2,"hosts":[0,-1]}`, `{"ranks":2,"stages":[0,-4]}`, `{"ranks":2,"stages":[0,9]}`, `{"ranks":4}`} {
			testutil.Check(s, other.Announce(s.Context(), proto.Record{Digest: digest, Split: text}))
		}
		testutil.Check(s, to.serve(r))
		testutil.Equal(s, "hits", to.hits(0, prompt("b", 1)), 0)
	})
}

func TestANamespaceIsAnnouncedToEachServer(t *testing.T) {
	served(t, func(s *site) {
		s.open(kvcache.Options{})
		id, opaque := hybrid(), model()
		id.Label, id.Extra, opaque.Ranks = "shown", map[string]string{"rope": "1e6"}, 2
		from, r := s.deploy(id, plainShape(2)), request{keys: prompt("a", 1)}
		testutil.Must(s.cache.Namespace(opaque))(s)
		s.server.Stop()
		s.server = servertest.StartAt(s, s.server.Socket, owner.Config{RAMBytes: 8 * MiB})
		var known []proto.Identity
		s.await("both records", func() bool {
			known = testutil.Must(s.server.Owner.Identities(0))(s)
			return len(known) == 2
		})
		fields := map[string]string{}
		for _, id := range known {
			fields[id.Label] = fmt.Sprint(id.Fields)
		}
		testutil.Equal(s, "the described fields", fields["shown"], "[{data_type bfloat16} {extra.rope 1e6} {group.0 layers=0-2,4 heads=8 row_bytes=64 chunk_rows=48} "+
			"{group.1 layers=3,3,5,5 heads=2 row_bytes=70 chunk_rows=24} {model hybrid} {weights }]")
		testutil.Equal(s, "the opaque fields", fields["model"], "[{data_type bfloat16} {group.0 page_bytes=2x4096 chunk_blocks=8 parts=2} {model model} {ranks 2} {weights }]")
		from.store(r)
		testutil.Check(s, s.deploy(id, plainShape(1)).serve(r))
	})
}

func TestASubscriberHearsOfEverySplit(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		subscription, keys := testutil.Must(s.deploy(hybrid(), plainShape(1)).hosts[0].Subscribe(s.Context()))(s), prompt("a", 1)
		s.deploy(hybrid(), plainShape(2, 3)).store(request{keys: keys})
		var groups []int
		for len(groups) < 2 {
			for _, event := range testutil.Must(subscription.Next(s.Context()))(s) {
				testutil.Equal(s, "the event", event, kvcache.Event{Kind: kvcache.Stored, Key: keys[0], Group: event.Group})
				groups = append(groups, event.Group)
			}
		}
		testutil.Equal(s, "the groups", fmt.Sprint(slices.Sorted(slices.Values(groups))), "[0 1]")
	})
}

// A trainer opens a namespace for each version of its weights, and closes none.
func TestAClientWithEverMoreNamespacesCostsNobodyARecord(t *testing.T) {
	served(t, func(s *site) {
		s.open(kvcache.Options{})
		for version := range proto.MaxRecords {
			id := model()
			id.Weights = fmt.Sprint(version)
			if testutil.Must(s.cache.Namespace(id))(s); version%64 == 63 {
				s.flush()
			}
		}
		other := s.server.Owner.Connect()
		defer other.Close()
		testutil.Check(s, other.Announce(s.Context(), proto.Record{Split: "another client's"}))
		r := request{keys: prompt("a", 1)}
		s.deploy(hybrid(), plainShape(2)).store(r)
		testutil.Check(s, s.deploy(hybrid(), plainShape(1)).serve(r))
	})
}

func TestAHoldOutlastsTheLoadOfOneSlice(t *testing.T) {
	served(t, func(s *site) {
		s.open(kvcache.Options{})
		id, r := hybrid(), request{keys: prompt("a", 1)}
		id.Groups = id.Groups[:1]
		prefill := s.deploy(id, plainShape(2))
		prefill.store(r)
		testutil.Must(prefill.hosts[0].Lookup(s.Context(), r.keys, kvcache.LookupOptions{Hold: time.Hour, UntilLoaded: true}))(s)
		other := &site{T: s.T, device: s.device, cache: testutil.Must(kvcache.Open(s.Context(), kvcache.Options{Server: s.server.Socket}))(s)}
		defer other.stop()
		decode := other.deploy(id, plainShape(4))
		for i, rank := range []int{0, 2, 1, 3} {
			testutil.Equal(s, fmt.Sprintf("the holds after %d ranks' loads", i), s.stats().Holds, 1)
			testutil.Check(s, decode.tryLoad(r, decode.workers[rank]))
		}
		testutil.Equal(s, "the holds in the end", s.stats().Holds, 0)
	})
}

func TestALoadAsksAgainWhereATierHasFailedToSay(t *testing.T) {
	onHost(t, func(s *site) {
		bucket, r := new(fakeTier), request{keys: prompt("a", 2), byLayer: true}
		options := kvcache.Options{Backends: []kvcache.Backend{bucket.as(kvcache.S3)}}
		s.open(options)
		from := s.deploy(hybrid(), plainShape(2))
		from.store(r)
		s.open(options)
		from.reattach()
		var read atomic.Bool
		bucket.set(func(c call) error {
			if c.op == "read" {
				read.Store(true)
			} else if !read.Load() {
				return context.DeadlineExceeded
			}
			return nil
		})
		testutil.Check(s, s.deploy(hybrid(), plainShape(1)).tryLoad(r))
	})
}

func TestAChunkLoadsOnlyWithTheRowsThatItWasStoredWith(t *testing.T) {
	onHost(t, func(s *site) {
		s.openDir(kvcache.Options{})
		short, whole := request{keys: prompt("a", 1), lastRows: 23}, request{keys: prompt("b", 1)}
		from := s.deploy(hybrid(), plainShape(2))
		from.store(short)
		from.store(whole)
		short.lastRows, whole.lastRows = whole.lastRows, short.lastRows
		for _, want := range []error{kvcache.ErrInvalid, kvcache.ErrCorrupt} {
			to := s.deploy(hybrid(), plainShape(1))
			testutil.WantError(s, to.tryLoad(short), want, "bytes")
			testutil.WantError(s, to.tryLoad(whole), want, "bytes")
			s.openDir(kvcache.Options{})
		}
	})
}
