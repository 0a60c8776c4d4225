package kvcache_test

import (
	"bytes"
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func spell(tiers []kvcache.Tier) (letters string) {
	for _, t := range tiers {
		letters += t.String()[:1]
	}
	return letters
}

func TestPrefixAcrossAllTiers(t *testing.T) {
	onHost(t, func(s *site) {
		keys := prompt("a", 9)
		peer, s3 := s.filled(model(), keys[2:7]), s.filled(model(), keys[:8])
		// Neither has an unbroken run of what this host lacks.
		peer.drop(keys[4])
		s3.drop(keys[2], keys[5])
		s.openDir(kvcache.Options{})
		e := s.attach(model(), 0, len(keys))
		e.store(keys[:2])
		s.openDir(kvcache.Options{Backends: []kvcache.Backend{s3.as(kvcache.S3), peer.as(kvcache.Peer)}})
		e.reattach()
		e.load(keys[:1], kvcache.Disk)

		testutil.Equal(s, "local tiers", spell(e.lookup(keys, kvcache.LookupOptions{Local: true}).Tiers), "rd")
		testutil.Equal(s, "questions so far", peer.finds.Load()+s3.finds.Load(), 0)
		match := e.lookup(keys, kvcache.LookupOptions{Hold: time.Minute})
		defer match.Release()
		testutil.Equal(s, "tiers", spell(match.Tiers), "rdppspps")
		results, err := e.tryLoad(e.chunks(keys))
		testutil.WantError(s, err, kvcache.ErrNotFound, keys[8].String())
		for i, want := range match.Tiers {
			testutil.Equal(s, "a load's result", results[i], kvcache.Result{Tier: want})
		}
		s.flush()
		stats := s.stats()
		testutil.Equal(s, "hits and misses", [3]int64{stats.Peer.Hits, stats.S3.Hits, stats.Misses}, [3]int64{4, 2, 7 + 1})
		testutil.Equal(s, "bytes read", [2]int64{stats.Peer.ReadBytes, stats.S3.ReadBytes}, [2]int64{4 * chunkBytes, 2 * chunkBytes})
		testutil.Equal(s, "bytes sent back", stats.S3.WrittenBytes, 0)
		testutil.Equal(s, "the peers' rate is known", e.lookup(keys, kvcache.LookupOptions{}).Rate(kvcache.Peer) > 0, true)

		s.openDir(kvcache.Options{})
		e.reattach()
		e.load(keys[:8], kvcache.Disk)
	})
}

func TestBackendWithRanksAndOddSizes(t *testing.T) {
	onHost(t, func(s *site) {
		identity := kvcache.Identity{Model: "m", Ranks: 2, Groups: []kvcache.Group{
			{PageBytes: []int64{4100}, ChunkBlocks: 3}, {PageBytes: []int64{100}, ChunkBlocks: 2, Replicated: true},
		}}
		keys := prompt("a", 3)
		peer := s.filled(identity, keys)
		s.openDir(kvcache.Options{Backends: []kvcache.Backend{peer.as(kvcache.Peer)}})
		first, second := s.attach(identity, 0, 3), s.attach(identity, 1, 3)
		first.load(keys, kvcache.Peer)
		testutil.Equal(s, "tiers with one rank here", first.tiers(keys), "ppp")
		second.load(keys, kvcache.NoTier)
		testutil.Equal(s, "tiers with both", first.tiers(keys), "rrr")
		s.flush()
		file := testutil.Must(os.ReadFile(s.fileOf(keys[0])))(s)
		testutil.Equal(s, "the padding is clear", bytes.HasSuffix(file, make([]byte, 3000)), true)
	})
}

func TestRemotePrefixManyTimesTheArena(t *testing.T) {
	onHost(t, func(s *site) {
		keys := prompt("a", 40)
		far := s.filled(model(), keys)
		for _, kind := range []kvcache.Tier{kvcache.S3, kvcache.Peer} {
			s.open(kvcache.Options{RAMBytes: 8 * chunkBytes, Backends: []kvcache.Backend{far.as(kind)}})
			e := s.attach(model(), 0, len(keys))
			e.load(keys, kind)
			// Its held start now fills the arena.
			e.load(keys[:8], kvcache.NoTier)
			match := e.lookup(keys, kvcache.LookupOptions{Hold: time.Hour})
			testutil.Equal(s, "tiers", spell(match.Tiers), "rrrrrrrr"+strings.Repeat(kind.String()[:1], 32))
			if _, err := e.tryLoad(e.chunks(keys)); kind == kvcache.S3 {
				testutil.Check(s, err)
			} else {
				testutil.WantError(s, err, kvcache.ErrDropped, "held")
			}
		}
	})
}

func TestOnlyMissesAreAsked(t *testing.T) {
	onHost(t, func(s *site) {
		keys := prompt("a", 4)
		s3 := s.filled(model(), keys)
		s.open(kvcache.Options{Backends: []kvcache.Backend{s3.as(kvcache.S3)}})
		e := s.attach(model(), 0, 4)
		testutil.Equal(s, "tiers, twice", e.tiers(keys)+e.tiers(keys), "ssssssss")
		testutil.Equal(s, "questions for a repeated peek", s3.finds.Load(), 1)
		s3.drop(keys[2])
		testutil.Equal(s, "prefix after a chunk has gone", e.lookup(keys, kvcache.LookupOptions{}).Prefix, 2)
		e.load(keys[:2], kvcache.S3)
		testutil.Equal(s, "prefix in RAM", e.lookup(keys[:2], kvcache.LookupOptions{}).Prefix, 2)
		testutil.Equal(s, "questions", s3.finds.Load(), 2)
	})
}

func TestGuestsSeeOnlyThisHost(t *testing.T) {
	onHost(t, func(s *site) {
		far, near := prompt("far", 1), prompt("near", 3)
		s3 := s.filled(model(), far)
		s.open(kvcache.Options{RAMBytes: 2 * tier.ServingDivisor * chunkBytes, Backends: []kvcache.Backend{s3.as(kvcache.S3)}})
		e := s.attach(model(), 0, 3)
		e.store(near)
		testutil.Equal(s, "tiers for this host", e.tiers(far), "s")
		var shelf proto.Shelf
		for part := range s3.parts.Range {
			shelf = part.(proto.Part).Shelf
		}
		guest, keys := s3.env.Connect(), []proto.Key{far[0], near[0], near[1], near[2]}
		defer guest.Close()
		q := proto.Query{Shelves: []proto.Shelf{shelf}, Keys: keys, Each: true, Hold: 1, HoldFor: time.Hour}
		answer := testutil.Must(guest.Lookup(s.Context(), q))(s)
		testutil.Equal(s, "tiers for a guest", [4]proto.Tier(answer.Tiers), [4]proto.Tier{proto.NoTier, proto.RAM, proto.RAM, proto.RAM})

		var batch proto.Batch
		for i, key := range keys {
			batch.Requests = append(batch.Requests, proto.Request{Lease: uint64(1 + i), Part: proto.Part{Shelf: shelf, Key: key}, Bytes: chunkBytes})
		}
		grants := make(chan proto.Grant, len(keys))
		testutil.Check(s, guest.Begin(batch, func(g proto.Grant) { grants <- g }))
		testutil.WantError(s, (<-grants).Err, kvcache.ErrNotFound)
		testutil.Equal(s, "leases within the guests' share", len(grants), 2)
		testutil.Check(s, guest.End(s.Context(), []proto.Ending{{Lease: 2, Moved: true}}))
		testutil.Equal(s, "leases once one has ended", len(grants), 3)
		batch.Store = true
		testutil.WantError(s, guest.Begin(batch, nil), kvcache.ErrInvalid)
		stats := s.stats()
		testutil.Equal(s, "figures", [5]int64{stats.ServedBytes, stats.LoadedBytes, stats.RAMHits, stats.Holds, stats.Clients}, [5]int64{chunkBytes, 0, 0, 0, 1})
	})
}

func TestBadBackends(t *testing.T) {
	f := new(fakeTier)
	refusing := tier.NewBackend(tier.Plugin{Kind: proto.S3, Open: func(context.Context, tier.Env) (tier.Tier, error) {
		return nil, proto.Invalidf("no bucket")
	}})
	for words, opts := range map[string]kvcache.Options{
		"backend 0 is empty":          {Backends: []kvcache.Backend{{}}},
		"two backends for the s3":     {Backends: []kvcache.Backend{f.as(kvcache.S3), f.as(kvcache.S3)}},
		"no bucket":                   {Backends: []kvcache.Backend{f.as(kvcache.Peer), refusing}, RAMBytes: MiB, Dirs: []string{t.TempDir()}},
		"its own flags set the tiers": {Backends: []kvcache.Backend{f.as(kvcache.S3)}, Server: "/socket"},
	} {
		_, err := kvcache.Open(t.Context(), opts)
		testutil.WantError(t, err, kvcache.ErrInvalid, words)
	}
}
