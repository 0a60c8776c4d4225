package pool

import (
	"fmt"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/device"
)

const minPruneAt = 64

// A stash holds the free memory that one queue may still be using.
//
// Freeing calls no driver: it only stamps the node with the stash's epoch. When
// someone else needs the memory, the epoch is sealed and then the queue is
// asked, so the answer covers all work that came before any of those frees.
type stash struct {
	queue   *device.Queue
	epoch   uint64 // what a free is stamped with now
	stamped uint64 // the last epoch that had a free
	passed  uint64 // the last epoch whose work is known to be over
	wanted  uint64 // the epoch that fence works towards
	fencing bool

	cache            cache
	shared, tailored bins // by their segment's purpose
	parked           bins // nodes that wait for other queues too, or are leaving
}

func (st *stash) allBins() [3]*bins { return [...]*bins{&st.shared, &st.tailored, &st.parked} }

func (st *stash) stamp() use {
	st.stamped = st.epoch
	return use{st, st.epoch}
}

func (st *stash) lastUse() use { return use{st, st.stamped} }

// A use is the work on a stash's queue up to the end of an epoch.
type use struct {
	stash *stash
	epoch uint64
}

func (u use) over() bool { return u.epoch <= u.stash.passed }

// addTo keeps one use of each stash, and none that is over.
func (u use) addTo(uses []use) []use {
	if u.over() {
		return uses
	}
	for i := range uses {
		if uses[i].stash == u.stash {
			uses[i].epoch = max(uses[i].epoch, u.epoch)
			return uses
		}
	}
	return append(uses, u)
}

// stashOf returns nil for a queue that is not admitted.
func (p *Pool) stashOf(queue *device.Queue) *stash {
	if queue == nil {
		return p.atRest
	}
	if p.recent.queue != queue {
		st := p.stashes[queue]
		if st == nil {
			return nil
		}
		p.recent = st
	}
	return p.recent
}

func (p *Pool) allStashes() []*stash {
	return slices.AppendSeq([]*stash{p.atRest}, maps.Values(p.stashes))
}

func (p *Pool) admitted(queues []*device.Queue) bool {
	return !slices.ContainsFunc(queues, func(queue *device.Queue) bool { return p.stashOf(queue) == nil })
}

// admit gives each queue a stash, and gives up the lock to do so. Asking whether
// a queue is idle also makes its Close wait for a borrowed stream, so that a
// closed queue never hides pending work.
func (p *Pool) admit(queues ...*device.Queue) (err error) {
	if len(p.stashes) >= p.pruneAt {
		p.prune()
	}
	for _, queue := range queues {
		if p.stashOf(queue) != nil {
			continue
		}
		if p.unlocked(func() { _, err = queue.Idle() }); err != nil {
			return fmt.Errorf("the pool cannot follow the work of this queue: %w", err)
		}
		if p.stashes[queue] == nil {
			p.stashes[queue] = &stash{queue: queue, epoch: 1}
		}
	}
	return nil
}

// prune drops the stashes that hold nothing, or short-lived queues would pile up.
func (p *Pool) prune() {
	p.settle()
	maps.DeleteFunc(p.stashes, func(_ *device.Queue, st *stash) bool { return st.lastUse().over() && !st.fencing })
	p.recent, p.pruneAt = p.atRest, max(minPruneAt, 2*len(p.stashes))
}

// seal ends the stash's epoch, and returns it.
func (p *Pool) seal(st *stash) use {
	p.flush(st)
	st.epoch++
	return use{st, st.epoch - 1}
}

// settle frees for everyone what idle queues hold, and fences the busy ones.
// It gives up the lock meanwhile, but waits for no work.
func (p *Pool) settle() {
	var sealed []use
	for _, st := range p.stashes {
		if !st.lastUse().over() {
			sealed = append(sealed, p.seal(st))
		}
	}
	for _, u := range sealed {
		var idle bool
		if p.unlocked(func() { idle, _ = u.stash.queue.Idle() }); idle {
			p.pass(u)
		} else {
			p.want(u)
		}
	}
}

// want sees to it that the use is passed once it is over.
func (p *Pool) want(u use) {
	st := u.stash
	if u.over() || p.life.Err() != nil {
		return
	}
	if st.wanted = max(st.wanted, u.epoch); !st.fencing {
		st.fencing = true
		p.background.Go(func() { p.fence(st) })
	}
}

func (p *Pool) fence(st *stash) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for st.passed < st.wanted {
		sealed := p.seal(st)
		// Work that failed, or whose queue was closed, is over too.
		if p.unlocked(func() { _ = st.queue.Sync(p.life) }); p.life.Err() != nil {
			break
		}
		p.pass(sealed)
	}
	st.fencing = false
}

// pass notes that a sealed use is over, and moves on the nodes that waited for it.
func (p *Pool) pass(sealed use) {
	if sealed.over() {
		return
	}
	st := sealed.stash
	st.passed = sealed.epoch
	var due []*node
	for _, b := range st.allBins() {
		for n := range b.largestFirst() {
			if n.parked() && slices.ContainsFunc(n.uses, use.over) || !n.parked() && n.epoch <= st.passed {
				due = append(due, n)
			}
		}
	}
	// All come out before any goes back, since filing one can merge away another.
	for _, n := range due {
		if !n.parked() {
			n.uses = n.uses[:0]
		}
		n.unfile()
	}
	for _, n := range due {
		p.file(n)
	}
	p.signal()
}
