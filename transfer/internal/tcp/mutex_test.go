package tcp

import (
	"sync"
	"testing"
	"time"
)

func TestAnEagerMutexExcludesWhetherItSpinsOrSleeps(t *testing.T) {
	const users, turns = 4, 50
	for _, spin := range []time.Duration{0, 20 * time.Microsecond, time.Millisecond} {
		m, count := &eagerMutex{spin: spin}, 0
		var all sync.WaitGroup
		for range users {
			all.Go(func() {
				for range turns {
					m.Lock()
					before := count
					time.Sleep(time.Microsecond)
					count = before + 1
					m.Unlock()
				}
			})
		}
		if all.Wait(); count != users*turns {
			t.Errorf("with a spin of %v, %d of %d turns counted", spin, count, users*turns)
		}
	}
}
