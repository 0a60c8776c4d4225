package offload

import (
	"math/rand/v2"
	"reflect"
	"slices"

	"github.com/telpher-io/telpher/kvcache"
)

// inRAM makes a section whose cache has only an arena, for this many of the largest prompt.
func inRAM(prompts int64, run func(*suite, *rig) error) func(*suite) error {
	return func(s *suite) error {
		opts := kvcache.Options{RAMBytes: prompts * largest(s.workloads).bytes()}
		return s.eachWorkload(s.workloads, opts, func(r *rig) error { return run(s, r) })
	}
}

// eachWorkload sets the suite's rig to each workload in turn.
func (s *suite) eachWorkload(list []workload, opts kvcache.Options, run func(*rig) error) error {
	// No earlier workload's chunks may outlast a later one's.
	opts.Policy = "lru"
	if err := s.prepareRig(largest(list), opts); err != nil {
		return err
	}
	for _, w := range list {
		if err := steps(func() error { return s.rig.switchTo(w) }, func() error { return run(s.rig) }); err != nil {
			return err
		}
	}
	return nil
}

// prepareRig keeps as much of the suite's rig as fits.
func (s *suite) prepareRig(w workload, opts kvcache.Options) error {
	if s.rig != nil && s.rig.pool.Size() != 2*w.bytes() {
		s.closeRig()
	}
	if s.rig == nil {
		pages, err := newPages(s.ctx, s.Device, w)
		if err != nil {
			return err
		}
		s.rig = &rig{pages: pages}
	}
	r := s.rig
	if r.cache != nil && reflect.DeepEqual(r.options, opts) {
		return nil
	}
	r.closeCache()
	// The baselines' arena is faulted in while the cache's is.
	err := steps(func() error { return r.attach(opts) }, r.makeArena, func() error { return r.worker.WaitReady(s.ctx) })
	if err == nil {
		s.report("the arenas are ready")
	}
	return err
}

func (s *suite) closeRig() {
	if s.rig != nil {
		s.rig.close()
		s.rig = nil
	}
}

// takeTurns runs rounds, in each of which the baseline has a turn, and ours has one on fresh pages
// of each kind of data. Every other round goes backwards, so that a machine that drifts favours nobody.
func (s *suite) takeTurns(rounds int, baseline func() error, ours func(data int) error) error {
	var turns []func() error
	for i, d := range s.data {
		turns = append(turns, func() error {
			// With a new seed, bytes left from an earlier turn cannot pass the check.
			s.rig.data, s.rig.seed = d, rand.Uint64()
			return steps(s.rig.reset, func() error { return ours(i) })
		})
	}
	turns = slices.Insert(turns, 1, baseline)
	for range rounds {
		if err := steps(turns...); err != nil {
			return err
		}
		slices.Reverse(turns)
	}
	return nil
}

// nothing is the baseline of turns that need none.
func nothing() error { return nil }
