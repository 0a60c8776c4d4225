package shared

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// maxOwners bounds those that use a directory at once, since each reads the accounts of all.
const maxOwners = 256

var errCrowded = tier.Outage(fmt.Errorf("%w: %d owners share it already", proto.ErrLimit, maxOwners))

// The functions in this file but tend are called with the turn, and take the mutex themselves.

// sync is exchange without a new claim.
func (d *directory) sync() error {
	_, err := d.exchange(0)
	return err
}

// exchange writes this owner's account, with a claim to wanted more bytes, and then reads the others'. It joins if need be.
func (d *directory) exchange(wanted int64) (b *books, err error) {
	d.mu.Lock()
	b = d.inTouch()
	d.mu.Unlock()
	if b != nil {
		if err = d.drive.CheckClaim(); err == nil {
			err = d.publish(b, wanted, 0)
		}
	}
	// The account is gone if the others took this owner for dead, or if the directory was emptied.
	if b == nil || vfs.IsGone(err) || tier.IsOutage(err) {
		return d.join(wanted)
	} else if err != nil {
		return nil, err
	}
	return b, d.readOthers(b)
}

func (d *directory) join(wanted int64) (*books, error) {
	if d.scheduler.Now().Before(d.crowdedUntil) {
		return nil, errCrowded
	}
	if err := d.drive.Prepare(d.life, func() { d.steps.Add(1) }); err != nil {
		return nil, err
	}
	d.mu.Lock()
	old := d.books
	if d.books = nil; old != nil {
		old.own.closed, old.credit = true, 0
	}
	d.mu.Unlock()
	if old != nil {
		_ = d.publish(old, 0, 0) // Failing that, it is removed as a dead owner's.
	}
	b := &books{id: uint32(d.scheduler.Uint64()), own: account{capacity: d.CapacityBytes}, others: map[uint32]*member{}}
	if err := d.publish(b, wanted, unix.O_CREAT|unix.O_EXCL); errors.Is(err, unix.EEXIST) {
		return d.join(wanted)
	} else if err != nil {
		_ = d.FS.Remove(d.drive.AccountPath(b.id)) // As above.
		return nil, err
	}
	err := d.readOthers(b)
	if err == nil && len(b.others) >= maxOwners {
		err = d.dismissStale(b)
	}
	if err != nil {
		_ = d.FS.Remove(d.drive.AccountPath(b.id)) // As above.
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.books = b
	d.startCensus()
	return b, nil
}

func (d *directory) publish(b *books, wanted int64, flags int) error {
	d.mu.Lock()
	b.own.sequence++
	b.own.claimed = b.spent + b.credit + wanted
	own := b.own
	d.mu.Unlock()
	defer d.steps.Add(1)
	return d.writeAccount(b.id, own, flags)
}

func (d *directory) readOthers(b *books) error {
	ids, err := d.drive.Accounts()
	if err != nil {
		return err
	}
	accounts := map[uint32]account{}
	// A listing without this owner's account may be of whatever lies below the mount.
	if !slices.Contains(ids, b.id) {
		if err := d.drive.CheckClaim(); err != nil {
			return err
		}
	}
	ids = slices.DeleteFunc(ids, func(id uint32) bool { return id == b.id })
	if err := sched.Each(d.scheduler, len(ids), parallelCalls, func(i int) error { return d.readOther(b, ids[i], accounts) }); err != nil {
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	b.update(accounts, d.scheduler.Now())
	return nil
}

func (d *directory) readOther(b *books, id uint32, into map[uint32]account) (err error) {
	// Only the turn's holder changes the members.
	var known account
	if m := b.others[id]; m != nil {
		known = m.account
	}
	a := known
	if !known.closed {
		a, err = d.readAccount(id)
		d.steps.Add(1)
	}
	switch {
	case vfs.IsGone(err):
		return nil
	case errors.Is(err, errTorn):
		a = known // Its owner is writing it, and will read this one's afterwards.
	case err != nil:
		return err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	into[id] = a
	return nil
}

// dismiss removes the accounts that nobody needs any more: those long silent, and all if every other owner has closed.
func (d *directory) dismiss(b *books) (alone bool, err error) {
	known, _ := b.members()
	for _, id := range slices.Sorted(maps.Keys(b.others)) {
		if known == 1 || b.others[id].silentBeats >= deadBeats {
			if failure := d.FS.Remove(d.drive.AccountPath(id)); !vfs.IsGone(failure) {
				err = errors.Join(err, failure)
			}
		}
	}
	return known == 1, err
}

// dismissStale is for a newcomer that finds no room. Owners that keep crashing would never live to count each
// other's silence, so it goes by the accounts' times. An owner that it wrongs has only to join afresh.
func (d *directory) dismissStale(b *books) error {
	own, err := drive.FreshStat(d.FS, d.FS, d.drive.AccountPath(b.id))
	if err != nil {
		return err
	}
	ids := slices.Sorted(maps.Keys(b.others))
	err = sched.Each(d.scheduler, len(ids), parallelCalls, func(i int) error {
		d.steps.Add(1)
		info, err := drive.FreshStat(d.FS, d.FS, d.drive.AccountPath(ids[i]))
		if err == nil && own.Modified.Sub(info.Modified) > downBeats*d.Beat {
			err = d.FS.Remove(d.drive.AccountPath(ids[i]))
		}
		if vfs.IsGone(err) {
			return nil
		}
		return err
	})
	return cmp.Or(err, d.readOthers(b))
}

// giveWay is for a newcomer that has seen too many others run. Their accounts alone could have been dead ones'.
func (d *directory) giveWay() error {
	err := d.leave()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.books, d.crowdedUntil = nil, d.scheduler.Now().Add(deadBeats*d.Beat)
	return errors.Join(errCrowded, err)
}

// closeBooks returns nil if the owner has not joined.
func (d *directory) closeBooks() *books {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.books != nil {
		d.books.own.closed, d.books.credit = true, 0
	}
	return d.books
}

func (d *directory) leave() error {
	b := d.closeBooks()
	if b == nil || tier.IsOutage(d.drive.CheckClaim()) {
		return nil
	}
	err := d.publish(b, 0, 0)
	if err == nil {
		err = d.readOthers(b)
	}
	alone := false
	if err == nil {
		alone, err = d.dismiss(b)
	}
	if alone {
		err = errors.Join(err, d.FS.Remove(d.drive.AccountPath(b.id)))
	}
	if vfs.IsGone(err) {
		return nil // Another that left at the same time has cleared up.
	}
	return err
}

// beat shows that this owner lives, gives its unspent credit back, and ages the others.
func (d *directory) beat() error {
	d.mu.Lock()
	if d.books != nil {
		d.books.credit = 0
	}
	d.mu.Unlock()
	b, err := d.exchange(0)
	if err != nil {
		return err
	}
	d.mu.Lock()
	for _, m := range b.others {
		m.silentBeats++
	}
	if b.censusDue--; b.censusDue < 0 {
		d.startCensus()
	}
	d.mu.Unlock()
	if b.beats++; b.beats <= downBeats && b.living() >= maxOwners {
		return d.giveWay()
	}
	_, err = d.dismiss(b)
	return err
}

// tend looks after the directory for as long as it is open.
func (d *directory) tend() {
	for failing := false; sched.Sleep(d.life, d.scheduler, d.Beat) == nil; {
		d.touches.forget()
		err := errors.Join(d.inTurn(d.life, func() {}, d.beat), d.drive.Tend(func() {}))
		if err == nil {
			err = d.trim()
		}
		if err != nil && !failing && d.life.Err() == nil {
			d.log.Warn("cannot keep the shared directory's accounts", "dir", d.Dir, "error", err)
		}
		failing = err != nil
	}
}
