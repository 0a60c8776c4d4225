package offload

import (
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/kvcache"
)

// An engine is tensor ranks that each have some of the heads in the rig's pages.
type engine []*kvcache.Worker

var engineSizes = [...]int{1, 2, 4, 8}

// recutSamples has the times of loads, by the size that stored and then the size that loads.
type recutSamples [len(engineSizes)][len(engineSizes)]bench.Samples

// recut measures loads of what an engine of another size has stored. Opaque pages cannot be re-cut.
func (s *suite) recut(r *rig) (err error) {
	if r.heads == 0 {
		return nil
	}
	var engines [len(engineSizes)]engine
	for i, ranks := range engineSizes {
		for rank := range ranks {
			_, worker, err := r.attachRank(rank, ranks)
			if err != nil {
				return err
			}
			defer worker.Close()
			engines[i] = append(engines[i], worker)
		}
	}
	ours := make([]recutSamples, len(s.data))
	if err := s.takeTurns(1+s.rounds(3, 1), nothing, func(i int) error { return r.loadEveryPair(engines[:], &ours[i]) }); err != nil {
		return err
	}
	for i, d := range s.data {
		for to, loading := range engineSizes {
			for from, storing := range engineSizes {
				// The first round is not counted.
				if from != to {
					s.compare(fmt.Sprintf("re-cut %d to %d ranks %s", storing, loading, r.title(d)), ours[i][from][to][1:].Rates(r.bytes()), "GB/s",
						fmt.Sprintf("%d to %[1]d ranks", loading), ours[i][to][to][1:].Rates(r.bytes()))
				}
			}
		}
	}
	return nil
}

// loadEveryPair has each engine store a prompt, and all of them load it.
func (r *rig) loadEveryPair(engines []engine, samples *recutSamples) error {
	for from, storing := range engines {
		p := newPrompt(r.chunks())
		if err := storing.inTurn(func(w *kvcache.Worker) error { return r.storeWith(w, p) }); err != nil {
			return err
		}
		chunks := p.chunks(r.targets, r.chunkBlocks)
		for to, loading := range engines {
			load := func() error {
				return loading.inTurn(func(w *kvcache.Worker) error { return r.loadWith(w, chunks, kvcache.RAM) })
			}
			if err := steps(r.reset, timed(&samples[from][to], load), r.checkAll); err != nil {
				return err
			}
		}
	}
	return nil
}

// inTurn runs one rank after another, so that each has the bus to itself, as it would on a GPU of its own.
func (e engine) inTurn(run func(*kvcache.Worker) error) (err error) {
	for _, worker := range e {
		err = errors.Join(err, run(worker))
	}
	return err
}
