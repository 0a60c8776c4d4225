package offload

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

// promptChunks is the length of a tiny cache's prompts: 128K tokens.
const promptChunks = 512

// A tiny cache has chunks that hold only their own key, for measuring the index. It needs no GPU.
type tiny struct {
	ctx       context.Context
	device    *device.Device
	memory    device.Memory
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	blocks    []int
}

func openTiny(ctx context.Context, opts kvcache.Options) (t *tiny, err error) {
	const pageBytes = int64(len(kvcache.Key{}))
	t = &tiny{ctx: ctx}
	for block := range promptChunks {
		t.blocks = append(t.blocks, block)
	}
	identity := kvcache.Identity{Model: "tiny", Groups: []kvcache.Group{{PageBytes: []int64{pageBytes}, ChunkBlocks: 1}}}
	err = steps(
		func() (err error) { t.device, err = device.Open("host"); return err },
		func() (err error) { t.memory, err = t.device.Alloc(device.Local, promptChunks*pageBytes); return err },
		func() (err error) { t.cache, err = kvcache.Open(ctx, opts); return err },
		func() (err error) { t.namespace, err = t.cache.Namespace(identity); return err },
		func() (err error) {
			t.worker, err = t.namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{{{Memory: t.memory}}}})
			return err
		})
	if err != nil {
		t.close()
		return nil, err
	}
	return t, nil
}

func (t *tiny) close() {
	if t.cache != nil {
		_ = t.cache.Close(t.ctx) // fill has flushed.
	}
	t.device.Close()
}

// tinyPrompt returns the keys of prompt n, which are the same in every run, and what its blocks hold.
func tinyPrompt(n int) (p prompt, content []byte) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], uint64(n))
	content = make([]byte, promptChunks*len(kvcache.Key{}))
	_, _ = rand.NewChaCha8(seed).Read(content) // It never fails.
	for rest := content; len(rest) > 0; rest = rest[len(kvcache.Key{}):] {
		p = append(p, kvcache.Key(rest))
	}
	return p, content
}

// fill stores the first count prompts, and checks the last by loading it.
func (t *tiny) fill(count int) error {
	for n := range count {
		p, content := tinyPrompt(n)
		copy(t.memory.Bytes(), content)
		job, err := t.worker.Store(t.ctx, p.chunks(t.blocks, 1), kvcache.JobOptions{Wait: true})
		if err == nil {
			_, err = job.Wait(t.ctx)
		}
		if err != nil {
			return err
		}
	}
	return errors.Join(t.cache.Flush(t.ctx), t.load(count-1))
}

// find fails unless all of a prompt hits.
func (t *tiny) find(p prompt) error {
	match, err := t.namespace.Lookup(t.ctx, p, kvcache.LookupOptions{})
	if err == nil && match.Prefix != len(p) {
		err = fmt.Errorf("%d of %d stored keys were found", match.Prefix, len(p))
	}
	return err
}

// load looks prompt n up, loads it and checks its bytes.
func (t *tiny) load(n int) error {
	p, content := tinyPrompt(n)
	clear(t.memory.Bytes())
	if err := t.find(p); err != nil {
		return err
	}
	job, err := t.worker.Load(t.ctx, p.chunks(t.blocks, 1), kvcache.JobOptions{})
	if err != nil {
		return err
	}
	if _, err = job.Wait(t.ctx); err == nil && !bytes.Equal(t.memory.Bytes(), content) {
		err = errors.New("wrong bytes were loaded")
	}
	return err
}
