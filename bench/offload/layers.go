package offload

import (
	"errors"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/kvcache"
)

// layerSamples are the times from the call that starts a load until another queue gets past its wait for a layer.
type layerSamples struct{ first, last bench.Samples }

// layers measures loads by layer. A workload of one tensor has none.
func (s *suite) layers(r *rig) error {
	if r.tensors == 1 {
		return nil
	}
	var dma bench.Samples
	ours := make([]layerSamples, len(s.data))
	err := s.takeTurns(1+s.rounds(7, 2), timed(&dma, func() error { return r.dma(r.bytes(), false) }), func(i int) error {
		p := newPrompt(r.chunks())
		return steps(func() error { return r.store(p) }, func() error { return r.loadByLayer(p, &ours[i]) })
	})
	if err != nil {
		return err
	}
	// The first round is not counted.
	const ms = time.Millisecond
	for i, d := range s.data {
		s.compare("first layer "+r.title(d), ours[i].first[1:].Times(ms), "ms", oneDMA, dma[1:].Times(ms))
		s.compare("last layer "+r.title(d), ours[i].last[1:].Times(ms), "ms", oneDMA, dma[1:].Times(ms))
	}
	return nil
}

// loadByLayer checks the layers as soon as the wait for them is over, and not only once the job is.
func (r *rig) loadByLayer(p prompt, samples *layerSamples) error {
	chunks, began := p.chunks(r.targets, r.chunkBlocks), time.Now()
	job, err := r.worker.Load(r.ctx, chunks, kvcache.JobOptions{ByLayer: true})
	if err != nil {
		return err
	}
	await := func(layer int, times *bench.Samples) error {
		err := errors.Join(job.WaitLayer(r.ctx, r.queue, layer), r.sync())
		*times = append(*times, time.Since(began))
		return errors.Join(err, r.queueCheck(layer+1, r.blocks))
	}
	return errors.Join(await(0, &samples.first), await(r.tensors-1, &samples.last), r.finishLoad(job, kvcache.RAM), r.checkAll())
}
