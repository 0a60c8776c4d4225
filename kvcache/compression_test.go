package kvcache_test

import (
	"encoding/hex"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

// attachKV is attach for an engine whose pages compress as a model's do.
func (s *site) attachKV(identity kvcache.Identity, capacity int) *engine {
	e := s.attach(identity, 0, capacity)
	e.elements = codec.TypeNamed(identity.DataType)
	return e
}

func TestCompressedChunksComeBackFromEveryTier(t *testing.T) {
	everywhere(t, func(s *site) {
		for dataType, ratio := range map[string]float64{"torch.bfloat16 auto": 1.35, "half": 1.08, "torch.bfloat16 fp8": 1.1, "fp8_e5m2": 1.25} {
			identity := kvcache.Identity{Model: "m", DataType: dataType, Groups: []kvcache.Group{
				{PageBytes: []int64{160 * KiB, 16 * KiB}, ChunkBlocks: 3}, {PageBytes: []int64{8 * KiB, 4101, 1}, ChunkBlocks: 5},
			}}
			s.dir = s.TempDir()
			s.openDir(kvcache.Options{})
			e, keys := s.attachKV(identity, 2), prompt("a", 2)
			e.store(keys)
			if stats := s.stats(); float64(stats.RAMPlainBytes) < ratio*float64(stats.RAMBytes) {
				s.Errorf("%s: %d bytes take %d", dataType, stats.RAMPlainBytes, stats.RAMBytes)
			}
			e.load(keys, kvcache.RAM)

			// A loader decodes whatever its own settings, and writes only the blocks that it is asked for.
			s.openDir(kvcache.Options{NoCompression: true})
			e.reattach()
			chunks := e.chunks(keys)
			chunks[0].FirstBlock, chunks[0].Blocks = 1, chunks[0].Blocks[:1]
			chunks[3].FirstBlock, chunks[3].Blocks = 2, chunks[3].Blocks[:2]
			testutil.Equal(s, "tier", testutil.Must(e.tryLoad(chunks))(s)[0].Tier, kvcache.Disk)
		}
	})
}

func TestSomeChunksStayPlain(t *testing.T) {
	onHost(t, func(s *site) {
		for name, c := range map[string]struct {
			options  kvcache.Options
			dataType string
			elements codec.Type
		}{
			"turned off":   {kvcache.Options{NoCompression: true}, "bfloat16", codec.BFloat16},
			"another type": {kvcache.Options{}, "float32", codec.BFloat16},
			"no type":      {kvcache.Options{}, "", codec.BFloat16},
			"random bytes": {kvcache.Options{}, "bfloat16", codec.Bytes},
		} {
			s.open(c.options)
			identity, keys := model(), prompt("a", 2)
			identity.DataType = c.dataType
			e := s.attach(identity, 0, 2)
			e.elements = c.elements
			e.store(keys)
			testutil.Equal(s, name, s.stats().RAMBytes, 2*chunkBytes)
			e.load(keys, kvcache.RAM)
		}
	})
}

// spoil changes a byte of a chunk in the arena, as any of a server's clients could.
func (e *engine) spoil(key kvcache.Key, offset int) {
	session := e.server.Owner.Connect()
	defer session.Close()
	part := proto.Part{Key: key, Shelf: proto.Shelf{Namespace: proto.Namespace(testutil.Must(hex.DecodeString(e.namespace.String()))(e)), Ranks: 1}}
	grants := make(chan proto.Grant, 1)
	testutil.Check(e, session.Begin(proto.Batch{Requests: []proto.Request{{Lease: 1, Part: part, Bytes: chunkBytes}}}, func(g proto.Grant) { grants <- g }))
	grant := <-grants
	testutil.Check(e, grant.Err)
	session.Arena().Slice(grant.Extents[0])[offset] ^= 0x40
	testutil.Check(e, session.End(e.Context(), []proto.Ending{{Lease: 1, Moved: true}}))
}

func TestAnUndecodableChunkFailsAloneAndIsDropped(t *testing.T) {
	everywhere(t, func(s *site) {
		if !s.served {
			s.Skip("only a server's arena is within reach")
		}
		const entry, firstSlab = 44, 128
		for _, offset := range []int{entry, firstSlab} {
			s.dir = s.TempDir()
			s.openDir(kvcache.Options{})
			e, keys := s.attachKV(model(), 2), prompt("a", 2)
			e.store(keys)
			s.flush()
			e.spoil(keys[1], offset)
			chunks := e.chunks(keys)
			job := testutil.Must(e.worker.Load(s.Context(), chunks, kvcache.JobOptions{ByLayer: true}))(s)
			testutil.Check(s, job.WaitLayer(s.Context(), e.queue, 1))
			results, _ := job.Wait(s.Context())
			testutil.Check(s, results[0].Err)
			testutil.WantError(s, results[1].Err, kvcache.ErrCorrupt, "undecodable")
			testutil.Equal(s, "tiers", e.tiers(keys), "rn")
			e.store(keys)
			e.load(keys, kvcache.RAM)
		}
	})
}
