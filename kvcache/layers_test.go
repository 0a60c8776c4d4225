package kvcache_test

import (
	"context"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

// attachLayered attaches two groups whose layers are interleaved, out of order, and in part shared.
func (s *site) attachLayered(capacity int) *engine {
	identity := model()
	identity.Groups = []kvcache.Group{{PageBytes: []int64{8 * KiB, 8 * KiB, 8 * KiB}, ChunkBlocks: 4}, {PageBytes: []int64{4 * KiB, 100}, ChunkBlocks: 2}}
	e := s.attachKV(identity, capacity)
	e.layout.Layers = [][]int{{4, 0, 2}, {1, 1}}
	e.reattach()
	return e
}

// followLayers loads chunks, and checks each tensor as soon as the engine's queue is past its layer.
func (e *engine) followLayers(chunks, found []kvcache.Chunk, opts kvcache.JobOptions) []kvcache.Result {
	e.Helper()
	e.compute(nil)
	job := testutil.Must(e.worker.Load(e.Context(), chunks, opts))(e)
	for layer := range 6 {
		testutil.Check(e, job.WaitLayer(e.Context(), e.queue, layer))
		for g, tensors := range e.layout.Groups {
			for i, t := range tensors {
				if e.layout.Layers[g][i] == layer {
					got := make([]byte, t.Memory.Size())
					testutil.Check(e, e.queue.Read(e.Context(), got, t.Memory))
					testutil.WantBytes(e, got, e.image(g, i, found))
				}
			}
		}
	}
	results, _ := job.Wait(e.Context())
	testutil.Check(e, job.WaitLayer(e.Context(), e.queue, 0))
	return results
}

func TestLayersArriveBeforeTheQueueGoesOn(t *testing.T) {
	everywhere(t, func(s *site) {
		// From files, the job is several times its window.
		for _, opts := range []kvcache.Options{{}, {NoCompression: true}, {RAMBytes: 1 * MiB}} {
			s.dir = s.TempDir()
			s.openDir(opts)
			e, keys := s.attachLayered(17), prompt("a", 17)
			e.store(keys[:16])
			for _, byLayer := range []bool{true, false} {
				chunks := e.chunks(keys)
				var found []kvcache.Chunk
				for _, c := range chunks {
					if c.Key != keys[16] {
						found = append(found, c)
					}
				}
				for i, result := range e.followLayers(chunks, found, kvcache.JobOptions{ByLayer: byLayer}) {
					if (result.Err != nil) != (chunks[i].Key == keys[16]) {
						s.Errorf("chunk %d: %v", i, result.Err)
					}
				}
			}
			e.followLayers(nil, nil, kvcache.JobOptions{ByLayer: true})
		}
	})
}

// The chunks that are granted must not wait for one that is not, since it may be waiting for their leases.
func TestALoadByLayerGoesOnWithoutASlowChunk(t *testing.T) {
	onHost(t, func(s *site) {
		s.openDir(kvcache.Options{})
		e, slow, quick := s.attachKV(model(), 2), prompt("slow", 1), prompt("quick", 1)
		e.store(slow)
		s.openDir(kvcache.Options{})
		e.reattach()
		e.store(quick)
		_, release := s.faults.block(func(c call) bool { return c.op == "read" })
		defer release()
		chunks := e.chunks(append(slow, quick...))
		e.compute(nil)
		job := testutil.Must(e.worker.Load(s.Context(), chunks, kvcache.JobOptions{ByLayer: true}))(s)
		s.await("the quick chunk", func() bool { return s.stats().LoadedBytes == chunkBytes })
		ctx, cancel := context.WithTimeout(s.Context(), 10*time.Millisecond)
		defer cancel()
		testutil.WantError(s, job.WaitLayer(ctx, e.queue, 0), context.DeadlineExceeded)
		release()
		testutil.Check(s, job.WaitLayer(s.Context(), e.queue, 1))
		e.verify(chunks)
	})
}

func TestWaitLayerEndsWithItsContextOrItsJob(t *testing.T) {
	everywhere(t, func(s *site) {
		s.open(kvcache.Options{})
		e, keys := s.attachLayered(2), prompt("a", 2)
		e.store(keys)
		testutil.Check(s, e.worker.WaitReady(s.Context()))
		e.compute(nil)
		held := testutil.Must(s.device.NewQueue(device.QueueOptions{}))(s)
		release := devicetest.Hold(s, held)
		event := testutil.Must(held.Record())(s)
		defer event.Close()
		job := testutil.Must(e.worker.Load(s.Context(), e.chunks(keys), kvcache.JobOptions{ByLayer: true, After: event}))(s)
		ctx, cancel := context.WithTimeout(s.Context(), 10*time.Millisecond)
		defer cancel()
		testutil.WantError(s, job.WaitLayer(ctx, e.queue, 0), context.DeadlineExceeded, "")
		job.Cancel()
		testutil.Check(s, job.WaitLayer(s.Context(), e.queue, 4))
		_, err := job.Wait(s.Context())
		testutil.WantError(s, err, context.Canceled, "")
		release()
		e.verify(nil)
	})
}

func TestMistakesAboutLayers(t *testing.T) {
	onHost(t, func(s *site) {
		s.open(kvcache.Options{})
		e := s.attach(model(), 0, 1)
		for mention, layers := range map[string][][]int{
			"layers for 0": {}, "2 tensors, and layers for 1": {{0}}, "layer -1": {{0, -1}}, "layer 65536": {{1 << 16, 0}},
		} {
			_, err := e.namespace.Attach(kvcache.Layout{Groups: e.layout.Groups, Layers: layers})
			testutil.WantError(s, err, kvcache.ErrInvalid, mention)
		}
		_, err := e.worker.Store(s.Context(), nil, kvcache.JobOptions{ByLayer: true})
		testutil.WantError(s, err, kvcache.ErrInvalid, "for loads")
		store := testutil.Must(e.worker.Store(s.Context(), nil, kvcache.JobOptions{}))(s)
		load := testutil.Must(e.worker.Load(s.Context(), nil, kvcache.JobOptions{}))(s)
		testutil.WantError(s, store.WaitLayer(s.Context(), e.queue, 0), kvcache.ErrInvalid, "for loads")
		testutil.WantError(s, load.WaitLayer(s.Context(), e.queue, -1), kvcache.ErrInvalid, "layer -1")
		testutil.WantError(s, load.WaitLayer(s.Context(), nil, 0), kvcache.ErrInvalid, "a queue of")
	})
}
