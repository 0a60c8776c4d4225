package partmover

import (
	"container/heap"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAnOrdinaryLoadIsOvertakenOnlySoOften(t *testing.T) {
	var waiting backlog
	load := func(layer int) *move {
		m := &move{progress: &Progress{turn: waiting.nextTurn(layer != unlayered)}, cursor: cursor{waves: []wave{{layer: layer}}}}
		testutil.Check(t, waiting.add([]*move{m}))
		return m
	}
	load(0)
	ordinary := load(unlayered)
	for range 3 * mostOvertakers {
		load(0)
	}
	before := 0
	for heap.Pop(&waiting.waiting) != ordinary {
		before++
	}
	if before != 1+mostOvertakers {
		t.Errorf("%d loads went before it: want the earlier one and %d more", before, mostOvertakers)
	}
}
