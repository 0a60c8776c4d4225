package api

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/keytest"
	"github.com/telpher-io/telpher/kvcache"
)

var tiersAtRest = []kvcache.Tier{kvcache.Disk, kvcache.Shared, kvcache.S3}

func (p place) under(t *testing.T, names ...string) place {
	p.options.KeyFile, p.options.RAMBytes = keytest.File(t, names...), 1<<20
	return p
}

// session loads some identities from the tier, and stores others.
func (p place) session(t *testing.T, tier kvcache.Tier, loaded []kvcache.Identity, stored ...kvcache.Identity) {
	cache := p.open(t)
	for _, identity := range loaded {
		loadFrom(t, cache, identity, tier)
	}
	for _, identity := range stored {
		move(t, cache, identity, true)
	}
	testutil.Check(t, errors.Join(cache.Flush(t.Context()), cache.Close(t.Context())))
}

// wantRefusal also requires that nothing changes.
func (p place) wantRefusal(t *testing.T, words ...string) {
	t.Helper()
	before := lasting(p.files())
	_, err := kvcache.Open(t.Context(), p.options)
	testutil.WantError(t, err, kvcache.ErrInvalid, words...)
	if errors.Is(err, kvcache.ErrCorrupt) || !maps.Equal(lasting(p.files()), before) {
		t.Errorf("the refusal speaks of damage, or has changed files: %v", err)
	}
}

// The samples' key is the SHA-256 of "sample". Encryption is random, so what is written today cannot be compared with them.
func TestStoredSamplesEncrypted(t *testing.T) {
	for tier, sample := range map[kvcache.Tier]string{kvcache.Disk: "stored/encrypted-disk-1", kvcache.S3: "stored/encrypted-s3-1"} {
		t.Run(tier.String(), func(t *testing.T) {
			if _, err := os.Stat(sample); err != nil && testutil.UpdatingGoldens() {
				p := newPlace(t, tier).under(t, "sample")
				p.session(t, tier, nil, plain, coded)
				testutil.Check(t, os.CopyFS(sample, p.files()))
			}
			p := newPlace(t, tier)
			p.put(os.DirFS(sample))
			p.under(t).wantRefusal(t, "no key file")
			p.under(t, "sample").session(t, tier, []kvcache.Identity{plain, coded})
		})
	}
}

func TestRotation(t *testing.T) {
	for _, tier := range tiersAtRest {
		t.Run(tier.String(), func(t *testing.T) {
			p, old, next := newPlace(t, tier), keytest.Keys(t, "old").Current(), keytest.Keys(t, "new").Current()
			p.under(t, "old").session(t, tier, nil, plain)
			p.under(t).wantRefusal(t, old.String(), "no key file")
			p.under(t, "new").wantRefusal(t, old.String(), next.String())
			p.under(t, "new", "old").session(t, tier, []kvcache.Identity{plain}, coded)
			for name, file := range p.files() {
				if strings.HasSuffix(name, ".kv") {
					header := testutil.Must(format.Decode(file.Data))(t)
					testutil.Equal(t, header.Label, header.Envelope.KeyID, map[string]format.KeyID{plain.Model: old, coded.Model: next}[header.Label])
				}
			}
			if tier != kvcache.S3 {
				p.under(t, "new").wantRefusal(t, old.String())
				p.under(t, "old").wantRefusal(t, next.String())
			}
			p.under(t, "old", "new").session(t, tier, []kvcache.Identity{plain, coded})
		})
	}
}

func TestTheFirstReleasesChunksHitBesideEncryptedOnes(t *testing.T) {
	for _, tier := range tiersAtRest {
		t.Run(tier.String(), func(t *testing.T) {
			p := newPlace(t, tier)
			p.put(os.DirFS("stored/" + tier.String() + "-1"))
			p.under(t, "a").wantRefusal(t, "not encrypted", `the line "none"`)
			p.under(t, "a", "none").session(t, tier, []kvcache.Identity{plain}, coded)
			p.under(t, "none", "a").session(t, tier, []kvcache.Identity{plain, coded})
			if tier != kvcache.S3 {
				p.under(t, "a").wantRefusal(t, "not encrypted")
			}
		})
	}
}

// Both hosts find the tier empty, so neither is refused.
func TestAHostWithAnotherKeyRemovesNothing(t *testing.T) {
	for _, tier := range tiersAtRest[1:] {
		t.Run(tier.String(), func(t *testing.T) {
			p := newPlace(t, tier)
			other := p.under(t, "b").open(t)
			p.under(t, "a").session(t, tier, nil, coded)
			before, namespace := p.files(), testutil.Must(other.Namespace(coded))(t)
			awaitHits(t, namespace, tier)
			worker := attachBlank(t, namespace, coded)
			results, _ := testutil.Must(worker.Load(t.Context(), []kvcache.Chunk{{Key: first, Blocks: []int{0, 1}}}, kvcache.JobOptions{}))(t).Wait(t.Context())
			testutil.WantError(t, results[0].Err, kvcache.ErrCorrupt, keytest.Keys(t, "a").Current().String())
			after := p.files()
			for name, file := range before {
				if strings.HasSuffix(name, ".kv") && (after[name] == nil || !bytes.Equal(after[name].Data, file.Data)) {
					t.Errorf("%s has changed", name)
				}
			}
		})
	}
}

func attachBlank(t *testing.T, namespace *kvcache.Namespace, identity kvcache.Identity) *kvcache.Worker {
	dev := devicetest.Open(t, "host")
	var tensors []kvcache.Tensor
	for _, pageBytes := range identity.Groups[0].PageBytes {
		memory := testutil.Must(dev.Alloc(device.Local, 2*pageBytes))(t)
		t.Cleanup(func() { testutil.Check(t, memory.Free()) })
		tensors = append(tensors, kvcache.Tensor{Memory: memory})
	}
	worker := testutil.Must(namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{tensors}}))(t)
	t.Cleanup(func() { testutil.Check(t, worker.Close()) })
	return worker
}
