package mapped

import (
	"cmp"
	"runtime"
	"sync/atomic"

	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	// A lone copy wakes firstHelpers. The others join in while copies follow each other, since a few cores cannot fill the memory's bus.
	firstHelpers = 3
	crewHelpers  = 11
	crewShares   = 24
	pageBytes    = 4 << 10
	minCrewBytes = 512 << 10
)

// A crew helps with copies that are done within Start. Those end before a sleeping core
// could join in, so the caller waits for none, and helpers stay a moment for the next copy.
type crew struct {
	helpers int
	latest  atomic.Pointer[chore]
	awake   [crewHelpers]atomic.Bool
}

// crewSize leaves a quarter of the cores to the rest of the program, and all to it where none can poll.
func crewSize() int {
	if memory.SpareCores == 0 {
		return 0
	}
	return min(runtime.GOMAXPROCS(0)*3/4-1, crewHelpers)
}

// A chore is a copy whose shares go to whoever claims them.
type chore struct {
	*list
	direction transport.Direction
	shares    [crewShares]share
	errs      [crewShares]error
	claimed   atomic.Uint32 // a bit for each share
	finished  atomic.Int32
}

func (c *crew) copy(l *list, direction transport.Direction) error {
	if c.helpers == 0 || l.bytes < minCrewBytes {
		return l.copyOnCPU(share{bytes: l.bytes}, direction)
	}
	job, shares := &chore{list: l, direction: direction}, l.cut((l.bytes/crewShares/pageBytes+1)*pageBytes)
	for i := range job.shares {
		job.shares[i], _ = shares.next()
	}
	c.latest.Store(job)
	defer c.latest.CompareAndSwap(job, nil)
	helpers := c.helpers
	if !c.awake[0].Load() {
		helpers = min(helpers, firstHelpers, max(memory.SpareCores, 1))
	}
	for i := range helpers {
		if !c.awake[i].Load() && c.awake[i].CompareAndSwap(false, true) {
			go c.help(i)
		}
	}
	job.work(0)
	for !memory.Spin(memory.LingerTime, func() bool { return job.finished.Load() == crewShares }) {
		runtime.Gosched() // a helper has been preempted
	}
	return cmp.Or(job.errs[:]...)
}

func (c *crew) help(helper int) {
	defer c.awake[helper].Store(false)
	var last, job *chore
	for memory.Spin(memory.LingerTime, func() bool { job = c.latest.Load(); return job != nil && job != last }) {
		job.work((helper + 1) * crewShares / (c.helpers + 1))
		last = job
	}
}

// work starts at a share of the worker's own, so that a buffer that is used again stays in the same cores' caches.
func (c *chore) work(first int) {
	for n := range crewShares {
		i := (first + n) % crewShares
		if c.claimed.Load()&(1<<i) == 0 && c.claimed.Or(1<<i)&(1<<i) == 0 {
			c.errs[i] = c.copyOnCPU(c.shares[i], c.direction)
			c.finished.Add(1)
		}
	}
}
