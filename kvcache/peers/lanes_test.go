package peers

import (
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/testutil"
)

// Each part takes 5 s, and the last of a client's six waits for longer than a loan may stall.
func TestPartsArriveInTurnWithoutStalling(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, from, began := &node{tuning: tuning{stall: 8 * time.Second}}, new(peer), time.Now()
		var parts sync.WaitGroup
		fetch := func(party uint64, arrival time.Duration) {
			parts.Go(func() {
				stalled := time.AfterFunc(n.stall, func() { t.Error("a part counts as stalled") })
				defer stalled.Stop()
				into := &tier.Memory{Party: party, Progress: func() { stalled.Reset(n.stall) }}
				testutil.Check(t, n.inLane(t.Context(), from, into, 1<<30, func(progress func()) error {
					for range 5 {
						time.Sleep(time.Second)
						progress()
					}
					return nil
				}))
				testutil.Equal(t, "a part's arrival", time.Since(began), arrival)
			})
			synctest.Wait()
		}
		for i := range time.Duration(6) {
			fetch(1, (1+i/2)*5*time.Second)
		}
		fetch(2, 5*time.Second)
		parts.Wait()
		testutil.Equal(t, "lanes left", len(n.lanes.open), 0)
	})
}
