package shared

import (
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// Time is counted in an owner's own beats, so no clocks are compared, and a stall of the whole mount ages nobody.
const (
	// An owner that has been silent for downBeats counts as down, and its capacity no longer binds.
	downBeats = 3
	// After deadBeats its account is removed, and then its temporary files.
	deadBeats = 30
	// An owner that has been out of touch for lapseBeats joins afresh: accounts may have come and gone unseen.
	lapseBeats = deadBeats / 2
	// censusBeats bounds how long files that were added or removed by hand go unnoticed.
	censusBeats = 360
)

// books are what one owner knows, from joining until it loses touch. The directory's mutex guards them.
type books struct {
	id uint32
	// own.claimed is brought up to date for each writing: spent, plus credit that no write has taken yet.
	own           account
	spent, credit int64
	others        map[uint32]*member
	// departed adds up the accounts that have been removed.
	departed totals
	synced   time.Time
	// beats counts those since it joined.
	beats int

	// offset turns the accounts' sum into the space in use. It has a meaning once counted is set.
	offset  int64
	counted bool
	// censusDue counts the beats until the next census.
	censusDue int
	// victims are the chunks of the last census, the oldest first. The turn guards them, and victimBytes, their sum.
	victims     [][]tier.Stored
	victimBytes int64
}

// A member is another owner.
type member struct {
	account
	silentBeats int
	// heard is set once its account has been seen to change.
	heard bool
}

func (b *books) sum() totals {
	sum := b.departed.plus(b.own.totals)
	for _, m := range b.others {
		sum = sum.plus(m.totals)
	}
	return sum
}

// capacity returns the smallest that a live owner was given.
func (b *books) capacity() int64 {
	capacity := b.own.capacity
	for _, m := range b.others {
		if !m.closed && m.silentBeats < downBeats && m.capacity > 0 {
			capacity = min(capacity, m.capacity)
		}
	}
	return capacity
}

// members includes this owner, and leaves out those that have closed.
func (b *books) members() (known, down int) {
	for _, m := range b.others {
		if !m.closed {
			known++
			down += min(m.silentBeats/downBeats, 1)
		}
	}
	return known + 1, down
}

// living counts the others that have been seen to run.
func (b *books) living() (count int) {
	for _, m := range b.others {
		if m.heard && !m.closed && m.silentBeats < downBeats {
			count++
		}
	}
	return count
}

// update takes in the accounts that the directory has now.
func (b *books) update(accounts map[uint32]account, now time.Time) {
	for id, m := range b.others {
		if _, present := accounts[id]; !present {
			delete(b.others, id)
			// Only a census can tell what became of its last claim.
			if m.landed != m.claimed {
				m.landed, b.censusDue = m.claimed, 0
			}
			b.departed = b.departed.plus(m.totals)
		}
	}
	for id, a := range accounts {
		if m := b.others[id]; m == nil || m.sequence != a.sequence {
			b.others[id] = &member{account: a, heard: m != nil}
		}
	}
	b.synced = now
}

// usedBytes returns the most that the directory can take if every claim is spent. The mutex is held.
func (d *directory) usedBytes(b *books) int64 {
	sum := b.sum()
	return b.offset + sum.claimed - sum.removed + d.drive.OverheadBytes() + int64(len(b.others)+2)*proto.PageBytes
}

// inTouch returns the books, or nil if the owner has to join. The mutex is held.
func (d *directory) inTouch() *books {
	if d.books == nil || d.scheduler.Now().Sub(d.books.synced) > lapseBeats*d.Beat {
		return nil
	}
	return d.books
}

func (d *directory) id() uint32 {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.books == nil {
		return 0
	}
	return d.books.id
}

// Usage implements tier.Capped.
func (d *directory) Usage() (usedBytes, capacityBytes, evictions int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	capacityBytes = d.CapacityBytes
	if b := d.books; b != nil {
		if capacityBytes = b.capacity(); b.counted {
			usedBytes = d.usedBytes(b)
		}
	}
	return usedBytes, capacityBytes, d.evictions.Load()
}

// Members implements tier.Group.
func (d *directory) Members() (known, down int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.books == nil {
		return 0, 0
	}
	return d.books.members()
}

// Stale implements tier.Group.
func (d *directory) Stale() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.books == nil || d.scheduler.Now().Sub(d.books.synced) > downBeats*d.Beat
}
