package api

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
	"time"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/internal/testutil/s3test"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
)

// Every sample under stored holds two chunks of plain, whose bytes are random, and from format 2 on two of coded, whose bytes shrink.
var (
	coded = kvcache.Identity{Model: "sample/coded", DataType: "bfloat16", Ranks: 1, Groups: []kvcache.Group{{PageBytes: []int64{4096, 3000, 50}, ChunkBlocks: 2}}}
	plain = kvcache.Identity{
		Model: "sample/modèle", Weights: "rev 7", DataType: "bfloat16", Ranks: 2, Extra: map[string]string{"rope": "500000", "layout": "NHD"},
		Groups: []kvcache.Group{{PageBytes: []int64{48, 80}, ChunkBlocks: 2}, {PageBytes: []int64{100}, ChunkBlocks: 2, Replicated: true}},
	}
	first = kvcache.Key{}.Next([]byte("first"))
	keys  = []kvcache.Key{first, first.Next([]byte("second"))}
)

// A place is a tier that outlasts a cache.
type place struct {
	options kvcache.Options
	put     func(files fs.FS)
	files   func() fstest.MapFS
}

func newPlace(t *testing.T, tier kvcache.Tier) place {
	if tier == kvcache.S3 {
		return newBucket(t)
	}
	dir := t.TempDir()
	p := place{
		options: kvcache.Options{Dirs: []string{dir}, MinFreeBytes: -1},
		put:     func(files fs.FS) { testutil.Check(t, os.CopyFS(dir, files)) },
		files:   func() fstest.MapFS { return readAll(t, os.DirFS(dir)) },
	}
	if tier == kvcache.Shared {
		p.options = kvcache.Options{SharedDir: dir, SharedCapacityBytes: 1 << 30, MinFreeBytes: -1}
	}
	return p
}

func newBucket(t *testing.T) place {
	folder, ctx := s3test.NewFolder(t), t.Context()
	bucket := s3.New(s3.Options{URL: folder.URL, Endpoint: folder.Endpoint, AccessKeyID: s3test.AccessKeyID, SecretAccessKey: s3test.SecretAccessKey})
	return place{
		options: kvcache.Options{Backends: []kvcache.Backend{bucket}},
		put: func(files fs.FS) {
			for name, file := range readAll(t, files) {
				testutil.Must(folder.Client.PutObject(ctx, s3test.Bucket, folder.Prefix+name, bytes.NewReader(file.Data), int64(len(file.Data)), minio.PutObjectOptions{}))(t)
			}
		},
		files: func() fstest.MapFS {
			files := fstest.MapFS{}
			for listed := range folder.Client.ListObjects(ctx, s3test.Bucket, minio.ListObjectsOptions{Prefix: folder.Prefix, Recursive: true}) {
				if testutil.Check(t, listed.Err); strings.HasPrefix(listed.Key, folder.Prefix+"hosts/") {
					continue // It lasts only as long as its cache is open.
				}
				object := testutil.Must(folder.Client.GetObject(ctx, s3test.Bucket, listed.Key, minio.GetObjectOptions{}))(t)
				files[strings.TrimPrefix(listed.Key, folder.Prefix)] = &fstest.MapFile{Data: testutil.Must(io.ReadAll(object))(t)}
				testutil.Check(t, object.Close())
			}
			return files
		},
	}
}

func readAll(t *testing.T, folder fs.FS) fstest.MapFS {
	files := fstest.MapFS{}
	testutil.Check(t, fs.WalkDir(folder, ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			files[name] = &fstest.MapFile{Data: testutil.Must(fs.ReadFile(folder, name))(t)}
		}
		return err
	}))
	return files
}

func (p place) open(t *testing.T) *kvcache.Cache {
	p.options.RAMBytes = 1 << 20
	cache := testutil.Must(kvcache.Open(t.Context(), p.options))(t)
	t.Cleanup(func() { testutil.Check(t, cache.Close(context.Background())) })
	return cache
}

// move stores both chunks from every rank, or loads them and compares.
func move(t *testing.T, cache *kvcache.Cache, identity kvcache.Identity, store bool) {
	dev, namespace := devicetest.Open(t, "host"), testutil.Must(cache.Namespace(identity))(t)
	for rank := range identity.Ranks {
		layout := kvcache.Layout{Rank: rank, Groups: make([][]kvcache.Tensor, len(identity.Groups))}
		var chunks []kvcache.Chunk
		wanted := map[device.Memory][]byte{}
		for g, group := range identity.Groups {
			for i, pageBytes := range group.PageBytes {
				memory, content := testutil.Must(dev.Alloc(device.Local, 4*pageBytes))(t), make([]byte, 4*pageBytes)
				testutil.Must(rand.NewChaCha8([32]byte{byte(g), byte(i), byte(rank * (1 - g))}).Read(content))(t) // The second group is replicated.
				for at := 1; identity.Model == coded.Model && at < len(content); at += 2 {
					content[at] = content[at]&0x80 | (0x3e + content[at]&1) // Four exponents.
				}
				if wanted[memory] = content; store {
					copy(memory.Bytes(), content)
				}
				layout.Groups[g] = append(layout.Groups[g], kvcache.Tensor{Memory: memory})
			}
			chunks = append(chunks, kvcache.Chunk{Key: keys[0], Group: g, Blocks: []int{2, 0}}, kvcache.Chunk{Key: keys[1], Parent: keys[0], Group: g, Blocks: []int{1, 3}})
		}
		finish(t, testutil.Must(namespace.Attach(layout))(t), chunks, store, wanted)
	}
}

// finish stores or loads chunks, requires that the worker's memory then has the wanted content, and frees it.
func finish(t *testing.T, worker *kvcache.Worker, chunks []kvcache.Chunk, store bool, wanted map[device.Memory][]byte) {
	start := worker.Load
	if store {
		start = worker.Store
	}
	testutil.Must(testutil.Must(start(t.Context(), chunks, kvcache.JobOptions{Wait: store}))(t).Wait(t.Context()))(t)
	testutil.Check(t, worker.Close())
	for memory, content := range wanted {
		testutil.WantBytes(t, memory.Bytes(), content)
		testutil.Check(t, memory.Free())
	}
}

func TestStoredSamples(t *testing.T) {
	for _, tier := range []kvcache.Tier{kvcache.Disk, kvcache.Shared, kvcache.S3} {
		samples := testutil.Must(filepath.Glob(fmt.Sprintf("stored/%s-*", tier)))(t)
		for _, sample := range samples {
			t.Run(filepath.Base(sample), func(t *testing.T) { loadSample(t, tier, sample) })
		}
		t.Run(tier.String()+" as written today", func(t *testing.T) { writeSample(t, tier, samples) })
	}
}

func loadSample(t *testing.T, tier kvcache.Tier, sample string) {
	p := newPlace(t, tier)
	p.put(os.DirFS(sample))
	cache := p.open(t)
	// The sample has the account of a running owner, whose cap is the smaller.
	if shared := testutil.Must(cache.Stats(t.Context()))(t).Shared; tier == kvcache.Shared && (shared.Members != 2 || shared.CapacityBytes != sampleCapBytes) {
		t.Errorf("the sample's account was not read: %+v", shared)
	}
	if strings.HasSuffix(sample, "-1") {
		// New chunks go beside the old ones.
		move(t, cache, coded, true)
		testutil.Check(t, errors.Join(cache.Flush(t.Context()), cache.Close(t.Context())))
		cache = p.open(t)
	}
	loadFrom(t, cache, plain, tier)
	loadFrom(t, cache, coded, tier)
}

func loadFrom(t *testing.T, cache *kvcache.Cache, identity kvcache.Identity, tier kvcache.Tier) {
	awaitHits(t, testutil.Must(cache.Namespace(identity))(t), tier)
	move(t, cache, identity, false)
}

func awaitHits(t *testing.T, namespace *kvcache.Namespace, tier kvcache.Tier) {
	// A busy machine may make a lookup miss its deadline.
	for began := time.Now(); ; time.Sleep(20 * time.Millisecond) {
		match := testutil.Must(namespace.Lookup(t.Context(), keys, kvcache.LookupOptions{}))(t)
		if slices.Equal(match.Tiers, []kvcache.Tier{tier, tier}) {
			break
		} else if time.Since(began) > 10*time.Second {
			t.Fatalf("found %v, want both chunks in %v", match.Tiers, tier)
		}
	}
}

const sampleCapBytes = 64 << 20

// writeSample requires that what today's code writes is among the samples, so that a new format gets its own.
func writeSample(t *testing.T, tier kvcache.Tier, samples []string) {
	p := newPlace(t, tier)
	p.options.SharedCapacityBytes = min(p.options.SharedCapacityBytes, sampleCapBytes)
	cache := p.open(t)
	move(t, cache, plain, true)
	move(t, cache, coded, true)
	testutil.Check(t, cache.Flush(t.Context()))
	if stats := testutil.Must(cache.Stats(t.Context()))(t); stats.RAMPlainBytes == stats.RAMBytes {
		t.Fatal("nothing has shrunk")
	}
	written := p.files()
	if slices.ContainsFunc(samples, func(sample string) bool { return maps.Equal(lasting(written), lasting(readAll(t, os.DirFS(sample)))) }) {
		return
	}
	if !testutil.UpdatingGoldens() {
		t.Fatal("no sample has what is written today. If that is a new format, run scripts/update-goldens")
	}
	testutil.Check(t, os.CopyFS(fmt.Sprintf("stored/%s-%d", tier, len(samples)+1), written))
}

// lasting leaves out what differs from run to run: an account's name, and all but its magic and version. Records have samples of their own.
func lasting(files fstest.MapFS) map[string]string {
	kept := map[string]string{}
	for name, file := range files {
		if folder, _, isAccount := strings.Cut(name, "/owners/"); isAccount {
			kept[folder] = string(file.Data[:12])
		} else if !strings.HasSuffix(name, ".record") {
			kept[name] = string(file.Data)
		}
	}
	return kept
}
