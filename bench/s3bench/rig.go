package s3bench

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/crc32c"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/s3"
)

// A rig is the paged tensors of one prompt, attached to a cache with nothing but the bucket behind it.
type rig struct {
	workload
	ctx       context.Context
	queue     *device.Queue
	pool      device.Memory
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	// mirror takes the pool's bytes, and sums has their checksum for each prompt.
	mirror []byte
	sums   [prompts]uint32
}

func (r *rig) open(dev *device.Device, bucket s3.Options) (err error) {
	r.cache, err = kvcache.Open(r.ctx, kvcache.Options{
		RAMBytes: (prompts - 1) * r.bytes(), Policy: "lru", Backends: []kvcache.Backend{s3.New(bucket)},
		Threads: 4, // Uploads are not measured, and a small server confirms few at a time sooner.
	})
	if err != nil {
		return err
	}
	var errs [3]error
	r.queue, errs[0] = dev.NewQueue(device.QueueOptions{})
	r.pool, errs[1] = dev.Alloc(device.Local, r.bytes())
	r.namespace, errs[2] = r.cache.Namespace(kvcache.Identity{
		Model: r.name, Groups: []kvcache.Group{{PageBytes: slices.Repeat([]int64{r.pageBytes}, r.tensors), ChunkBlocks: chunkBlocks}},
	})
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	tensors, size := make([]kvcache.Tensor, r.tensors), r.bytes()/int64(r.tensors)
	for i := range tensors {
		if tensors[i].Memory, err = r.pool.Slice(int64(i)*size, size); err != nil {
			return err
		}
	}
	if r.worker, err = r.namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{tensors}}); err != nil {
		return err
	}
	r.mirror = make([]byte, r.bytes())
	return r.worker.WaitReady(r.ctx)
}

func (r *rig) close() {
	// What was never made is refused, and every store has been flushed.
	_ = errors.Join(r.cache.Close(r.ctx), r.queue.Close(), r.pool.Free())
}

// layOut scatters a prompt's chunks over all blocks.
func (r *rig) layOut(prompt int) (keys []kvcache.Key, chunks []kvcache.Chunk) {
	var parent kvcache.Key
	for blocks := range slices.Chunk(rand.New(rand.NewPCG(1, 1)).Perm(r.chunks*chunkBlocks), chunkBlocks) {
		key := parent.Next([]byte{byte(prompt)})
		keys, chunks = append(keys, key), append(chunks, kvcache.Chunk{Key: key, Parent: parent, Blocks: blocks})
		parent = key
	}
	return keys, chunks
}

func (r *rig) store(prompt int) error {
	_, _ = rand.NewChaCha8([32]byte{byte(prompt)}).Read(r.mirror) // It never fails.
	r.sums[prompt] = crc32c.Update(0, r.mirror)
	if err := r.queue.Write(r.ctx, r.pool, r.mirror); err != nil {
		return err
	}
	_, chunks := r.layOut(prompt)
	job, err := r.worker.Store(r.ctx, chunks, kvcache.JobOptions{Wait: true})
	if err == nil {
		_, err = job.Wait(r.ctx)
	}
	return errors.Join(err, r.cache.Flush(r.ctx))
}

// load overwrites the prompt before it, so a page that is left out fails the check.
func (r *rig) load(prompt int, lookups, loads *bench.Samples) error {
	keys, chunks := r.layOut(prompt)
	if err := lookups.Time(func() error { return r.find(keys) }); err != nil {
		return err
	}
	var results []kvcache.Result
	err := loads.Time(func() error {
		job, err := r.worker.Load(r.ctx, chunks, kvcache.JobOptions{})
		if err == nil {
			results, err = job.Wait(r.ctx)
		}
		return err
	})
	if err = errors.Join(err, r.queue.Read(r.ctx, r.mirror, r.pool)); err != nil {
		return err
	}
	if i := slices.IndexFunc(results, func(result kvcache.Result) bool { return result.Tier != kvcache.S3 }); i >= 0 {
		return fmt.Errorf("chunk %d came from %v, not from the bucket", i, results[i].Tier)
	}
	if crc32c.Update(0, r.mirror) != r.sums[prompt] {
		return errors.New("wrong bytes were loaded")
	}
	return nil
}

// find asks again while lookups, each of which has a deadline, get further.
func (r *rig) find(keys []kvcache.Key) error {
	for found := 0; found < len(keys); {
		match, err := r.namespace.Lookup(r.ctx, keys[found:], kvcache.LookupOptions{})
		if err != nil {
			return err
		}
		if match.Prefix == 0 {
			return fmt.Errorf("lookups found %d of %d chunks in time", found, len(keys))
		}
		found += match.Prefix
	}
	return nil
}
