package shared

import (
	"cmp"
	"context"
	"fmt"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

const (
	// SlackDivisor sets the share of the capacity that all owners together claim ahead of their writes.
	SlackDivisor = 32
	// One claim is for at most maxClaimFiles writes, and maxClaimBytes unless a single one needs more.
	maxClaimFiles = 256
	maxClaimBytes = 1 << 30
	// A write gives up if it has got no room after this many censuses.
	maxCensuses = 8
)

var errCapacityTaken = fmt.Errorf("%w: the capacity is taken by files that are being written or in constant use", proto.ErrDropped)

// reserve gets room for a write, and returns the books that it is to be entered in.
func (d *directory) reserve(ctx context.Context, bytes int64, progress func()) (b *books, err error) {
	for range maxCensuses {
		if b = d.spend(bytes); b != nil {
			return b, nil
		}
		err = d.inTurn(ctx, progress, func() (err error) {
			// Whoever had the turn before may have claimed enough for this write too.
			if b = d.spend(bytes); b == nil {
				b, err = d.claim(ctx, bytes, progress)
			}
			return err
		})
		if b != nil || err != nil {
			return b, err
		}
		if err := d.awaitCensus(ctx, progress); err != nil {
			return nil, err
		}
	}
	return nil, errCapacityTaken
}

// spend takes bytes from the credit. It returns nil if there is too little.
func (d *directory) spend(bytes int64) *books {
	d.mu.Lock()
	defer d.mu.Unlock()
	b := d.inTouch()
	if b == nil || b.credit < bytes {
		return nil
	}
	b.credit -= bytes
	b.spent += bytes
	return b
}

// stepBytes returns how much to claim, or to evict, between two words to the others.
func (d *directory) stepBytes() int64 {
	_, capacity, _ := d.Usage()
	known, _ := d.Members()
	return min(capacity/SlackDivisor/int64(max(known, 1)), maxClaimBytes)
}

// claim spends bytes, and gets credit for the next writes. It returns nil if that takes a census. It has the turn.
//
// A claim is good if all claims together fit the cap, or once as much has been evicted as it adds.
func (d *directory) claim(ctx context.Context, bytes int64, progress func()) (*books, error) {
	wanted := max(bytes, min(d.stepBytes(), maxClaimFiles*bytes)/bytes*bytes)
	b, err := d.exchange(wanted)
	if err != nil {
		return nil, err
	}
	progress()
	excess, counted := d.excessBytes(b)
	if !counted {
		return nil, nil
	}
	owed := max(0, min(excess, wanted))
	freed, err := d.evict(ctx, b, owed, progress)
	if freed > 0 {
		err = cmp.Or(err, d.publish(b, wanted, 0))
	}
	// What has been freed is this owner's, even if it is less than was asked.
	granted := wanted - max(0, owed-freed)
	if err != nil || granted < bytes {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	b.spent += bytes
	b.credit += granted - bytes
	// Listing a large directory takes a while, so it starts before the victims run out.
	// By then most of the files have been replaced, which makes its cost a fixed one for each write.
	if b.victimBytes < b.capacity()/4 && excess > -b.capacity()/16 {
		d.startCensus()
	}
	return b, nil
}

func (d *directory) excessBytes(b *books) (excess int64, counted bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.usedBytes(b) - b.capacity(), b.counted
}

// trim restores the cap for a beat at most. A smaller setting may have broken it, or files that were copied in.
func (d *directory) trim() error {
	ctx, cancel := d.scheduler.WithTimeout(d.life, d.Beat)
	defer cancel()
	for more := true; more && ctx.Err() == nil; {
		err := d.inTurn(ctx, func() {}, func() (err error) {
			more, err = d.trimStep(ctx)
			return err
		})
		if err != nil && ctx.Err() == nil {
			return err
		}
	}
	return d.life.Err()
}

func (d *directory) trimStep(ctx context.Context) (more bool, err error) {
	d.mu.Lock()
	b := d.inTouch()
	d.mu.Unlock()
	if b == nil {
		return false, nil
	}
	excess, counted := d.excessBytes(b)
	if !counted || excess <= 0 {
		return false, nil
	}
	freed, err := d.evict(ctx, b, min(excess, d.stepBytes()), func() {})
	if freed == 0 {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.startCensus()
		return false, err
	}
	return true, cmp.Or(err, d.sync())
}

// evict removes the oldest chunks until bytes are free, or the victims run out. It has the turn.
func (d *directory) evict(ctx context.Context, b *books, bytes int64, progress func()) (int64, error) {
	var freed atomic.Int64
	var err error
	for freed.Load() < bytes && len(b.victims) > 0 && err == nil {
		var round []victim
		for planned := freed.Load(); len(round) < parallelCalls && planned < bytes && len(b.victims) > 0; {
			v := victim(b.victims[0])
			b.victims, planned = b.victims[1:], planned+v.diskBytes()
			b.victimBytes -= v.diskBytes()
			round = append(round, v)
		}
		err = sched.Each(d.scheduler, len(round), parallelCalls, func(i int) error { return d.remove(round[i], &freed) })
		err = cmp.Or(err, context.Cause(ctx))
		d.steps.Add(1)
		progress()
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	b.own.removed += freed.Load()
	return freed.Load(), err
}

// remove spares a chunk that has been used since the census. Of owners that race for a file, only one counts it.
func (d *directory) remove(v victim, freed *atomic.Int64) error {
	info, err := drive.FreshStat(d.FS, d.FS, d.drive.Path(v[0].Part))
	if vfs.IsGone(err) || err == nil && info.Modified.UnixNano() != v[0].Modified {
		return nil
	} else if err != nil {
		return err
	}
	for i, file := range v {
		if err := d.FS.Remove(d.drive.Path(file.Part)); vfs.IsGone(err) {
			continue
		} else if err != nil {
			return err
		}
		if freed.Add(format.DiskBytes(file.Bytes)); i == 0 {
			d.evictions.Add(1)
		}
	}
	return nil
}

// inFlight is the bytes of the running writes. The directory's mutex guards it.
type inFlight struct {
	// door has a token, with which one write at a time waits for room, so that small ones cannot starve it.
	door  chan struct{}
	bytes int64
	ended sched.Signal
}

// beginWrite waits until the running writes have room for bytes more within a quarter of the capacity.
func (d *directory) beginWrite(ctx context.Context, bytes int64) error {
	if err := d.scheduler.Await(ctx, d.running.door); err != nil {
		return err
	}
	defer func() { d.running.door <- struct{}{} }()
	for {
		d.mu.Lock()
		if d.running.bytes+bytes <= d.CapacityBytes/4 {
			d.running.bytes += bytes
			d.mu.Unlock()
			return nil
		}
		ended := d.running.ended.Next()
		d.mu.Unlock()
		if err := d.scheduler.Await(ctx, ended); err != nil {
			return err
		}
	}
}

func (d *directory) endWrite(bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.running.bytes -= bytes
	d.running.ended.Raise()
}
