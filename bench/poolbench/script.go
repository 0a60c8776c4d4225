package poolbench

import (
	"math/rand/v2"
	"slices"
)

// A step allocates size bytes into a slot, or with size zero frees the slot.
type step struct {
	slot int
	size int64
}

// A script is a workload written out, so that every allocator runs the same
// steps and no random number is drawn on the clock.
type script struct {
	steps   []step
	untimed int // the first steps, which only set the scene
	slots   int
}

// liveAfter returns the blocks that the first count steps leave allocated.
func (s *script) liveAfter(count int) []step {
	last := make([]step, s.slots)
	for _, st := range s.steps[:count] {
		last[st.slot] = st
	}
	return slices.DeleteFunc(last, func(st step) bool { return st.size == 0 })
}

func pairs(count int, size int64) *script {
	return &script{steps: slices.Repeat([]step{{size: size}, {}}, count), slots: 1}
}

// randomMix is the workload of RMM's random allocations benchmark. It also
// returns the most bytes that are ever live.
func randomMix(allocations int, maxSize, maxLive int64) (s *script, peakLive int64) {
	random := rand.New(rand.NewPCG(1, 2))
	s = &script{}
	var live []step
	var spareSlots []int
	var liveBytes int64
	for left := allocations; len(s.steps) < 2*allocations; {
		size := 1 + random.Int64N(maxSize)
		if len(live) == 0 || left > 0 && liveBytes+size < maxLive && random.Float64() < 0.73 {
			if len(spareSlots) == 0 {
				spareSlots, s.slots = append(spareSlots, s.slots), s.slots+1
			}
			st := step{spareSlots[len(spareSlots)-1], size}
			spareSlots, live, s.steps = spareSlots[:len(spareSlots)-1], append(live, st), append(s.steps, st)
			left, liveBytes = left-1, liveBytes+size
			peakLive = max(peakLive, liveBytes)
			continue
		}
		i := random.IntN(len(live))
		spareSlots, s.steps, liveBytes = append(spareSlots, live[i].slot), append(s.steps, step{slot: live[i].slot}), liveBytes-live[i].size
		live[i] = live[len(live)-1]
		live = live[:len(live)-1]
	}
	return s, peakLive
}

// churn holds a number of blocks live, and replaces one at random again and again.
func churn(live, replacements int, maxSize int64) *script {
	random := rand.New(rand.NewPCG(3, 4))
	s := &script{untimed: live, slots: live}
	for slot := range live {
		s.steps = append(s.steps, step{slot, 1 + random.Int64N(maxSize)})
	}
	for range replacements {
		slot := random.IntN(live)
		s.steps = append(s.steps, step{slot: slot}, step{slot, 1 + random.Int64N(maxSize)})
	}
	return s
}
