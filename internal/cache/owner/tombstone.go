package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

var errUncleared = errors.New("another host's erasure could not be carried out in it")

// tombstones carry erasures to hosts and drives that were away. In a backend, one tells the other hosts. In a directory, it
// says that the erasure has been carried out there, and so tells the other directories. No clock decides what is erased.
type tombstones struct {
	owner *Owner
	// known are those of the erasures that have at least begun here, the newest first. Its items never change in place.
	known []proto.Tombstone
	// unfinished are those among them that are being obeyed.
	unfinished []proto.Tombstone
}

// plots is a set of them, without any of a model.
type plots map[proto.Plot]bool

func (p plots) covers(shelf proto.Shelf) bool {
	all := proto.PlotsOf(shelf)
	return slices.ContainsFunc(all[:], func(plot proto.Plot) bool { return p[plot] })
}

// coversAllOf reports whether one has an identity for every tenant.
func (p plots) coversAllOf(stem proto.Stem) bool {
	return p[proto.Plot{}] || p[proto.Plot{}.Within(stem)]
}

// without returns a new list.
func without(list, others []proto.Tombstone) []proto.Tombstone {
	unwanted := make(map[proto.Tombstone]bool, len(others))
	for _, t := range others {
		unwanted[t] = true
	}
	return slices.DeleteFunc(slices.Clone(list), func(t proto.Tombstone) bool { return unwanted[t] })
}

// beyond returns those of others that have lacks, unless the limit would drop them at once.
func beyond(have, others []proto.Tombstone) []proto.Tombstone {
	if others = without(others, have); len(others) == 0 {
		return nil
	}
	latest, _ := proto.Latest(slices.Concat(have, others))
	return without(latest, have)
}

func (s *tombstones) learn(list []proto.Tombstone) {
	s.known, _ = proto.Latest(slices.Concat(s.known, list))
}

// obeyed returns those that hold for the arena. A successor has to hear the others afresh.
func (s *tombstones) obeyed() []proto.Tombstone {
	return without(s.known, s.unfinished)
}

// makeTombstones gives an erasure its time. Peers take that of the host that was asked, so that none erases a second time.
func (f *erasure) makeTombstones(asPeer bool) (made []proto.Tombstone) {
	o := f.owner
	if !asPeer || f.Time == 0 {
		if f.Time = o.scheduler.Now().UnixNano(); len(o.tombstones.known) > 0 {
			f.Time = max(f.Time, o.tombstones.known[0].Time+1)
		}
	}
	hasPeers := slices.ContainsFunc(o.tiers.all, func(t *openTier) bool { return t.level.ofHosts })
	for _, plot := range f.Plots() {
		made = append(made, proto.Tombstone{Plot: plot, Time: f.Time, ForPeers: asPeer || hasPeers && f.Reach == proto.Everywhere})
	}
	return made
}

func (t *openTier) listTombstones(op *operation) (found []proto.Tombstone, err error) {
	if informant, knows := t.Tier.(tier.Informant); knows {
		err = op.call(func() (err error) { found, err = informant.Tombstones(op.ctx); return err })
	}
	return found, err
}

// bury adds some to the tier, and removes those that they push beyond the limit.
func (t *openTier) bury(op *operation, list []proto.Tombstone) error {
	graveyard, keeps := t.Tier.(tier.Graveyard)
	have, err := t.listTombstones(op)
	if list = beyond(have, list); !keeps || err != nil || len(list) == 0 {
		return err
	}
	_, needless := proto.Latest(slices.Concat(have, list))
	return op.call(func() error { return graveyard.Bury(op.ctx, list, needless, op.progress) })
}

// hearAll comes before any directory is scanned. It does without a backend that is slow to answer, whose next tick tells.
func (s *tombstones) hearAll(ctx context.Context, working func(*openTier) bool) {
	o := s.owner
	var heard []proto.Tombstone
	for _, t := range o.tiers.all {
		if sharer, shared := t.Tier.(tier.Sharer); shared && sharer.Number() == 0 {
			continue // It has been waited for already.
		} else if t.level.ofHosts && (o.config.Predecessor != nil || len(o.disk.dirs) == 0) {
			t.hearTombstones() // This host has nothing from a time when it was away, so a silent peer need not hold it up.
		} else if _, knows := t.Tier.(tier.Informant); knows && working(t) {
			ctx, cancel := o.scheduler.WithTimeout(ctx, o.config.retryPause())
			_ = o.attempt(ctx, nil, func(op *operation) error {
				found, err := t.listTombstones(op)
				if heard = slices.Concat(heard, found); err == nil {
					t.heard = t.now()
				}
				return err
			})
			cancel()
		}
	}
	s.learn(heard)
}

// catchUp carries out the erasures that a directory has missed. It is down meanwhile, so none of its files is in the index.
func (d *directory) catchUp(op *operation) error {
	s := &d.owner.tombstones
	have, err := d.listTombstones(op)
	// Those that begin meanwhile may have passed it over.
	for missed := beyond(have, s.known); len(missed) > 0 && err == nil; missed = beyond(have, s.known) {
		search := searchForModelsOf(missed).amongKnown(d.owner)
		if err = search.inTier(op, d.openTier, nil); err != nil {
			break
		}
		f := &erasure{owner: d.owner, plots: search.plots(missed)}
		if err = f.walk(op, d.openTier); err == nil {
			_ = d.bury(op, missed) // Failing that, the next start erases again, which costs only misses.
			have = slices.Concat(have, missed)
		}
		if f.report.Chunks > 0 {
			d.owner.config.Log.Info(d.name+" has missed an erasure, which is now carried out", "chunks", f.report.Chunks)
		}
	}
	if err != nil {
		return fmt.Errorf("looking for erasures that it has missed: %w", err)
	}
	return nil
}

// hearings are the listings of a backend's tombstones.
type hearings struct {
	// heard is when they were last obeyed, or 0. hearing is set while that is under way.
	heard   moment
	hearing bool
	// buried are those that a bucket has been seen to have.
	buried []proto.Tombstone
}

// hearTombstones is a backend's part of a tick: it carries out the erasures of other hosts that have not reached this one.
func (t *openTier) hearTombstones() {
	o, interval := t.owner, t.level.rarity*t.owner.config.Stall
	if _, knows := t.Tier.(tier.Informant); !knows || t.hearing || t.heard != 0 && t.now()-t.heard < interval {
		return
	}
	t.hearing = true
	o.spawn(func() {
		o.mu.Lock()
		defer o.unlock()
		var found []proto.Tombstone
		err := o.attempt(o.life, nil, func(op *operation) (err error) { found, err = t.listTombstones(op); return err })
		if err == nil {
			err = o.tombstones.obey(found)
			t.buryAgain(found)
		}
		if t.hearing = false; err == nil {
			t.heard = t.now()
		}
	})
}

// buryAgain puts back what a bucket's lifecycle rule has removed, since a host may be away for longer than that keeps an object.
func (t *openTier) buryAgain(found []proto.Tombstone) {
	if !t.level.lapses {
		return
	}
	gone := beyond(found, t.buried)
	if t.buried = slices.Concat(found, gone); len(gone) > 0 {
		_ = t.owner.attempt(t.owner.life, nil, func(op *operation) error { return t.bury(op, gone) }) // The next hearing tries again.
	}
}

// obey erases for those that are new, from the arena and the directories. One that runs may be the very same, so it goes first.
func (s *tombstones) obey(found []proto.Tombstone) error {
	o := s.owner
	news := beyond(s.known, found)
	if len(news) == 0 {
		return nil
	} else if o.frozen || o.erasures.running > 0 {
		return proto.ErrUnavailable
	}
	search := searchForModelsOf(news).amongKnown(o)
	f := &erasure{Erasure: proto.Erasure{Reach: proto.OneDirectory}, owner: o, emptied: o.disk.dirs, plots: search.plots(news)}
	if err := o.erasures.begin(f); err != nil {
		return err
	}
	s.learn(news)
	s.unfinished = news
	for _, d := range o.disk.dirs {
		if d.state != down && o.attempt(o.life, d.openTier, func(op *operation) error { return search.inTier(op, d.openTier, nil) }) != nil {
			d.takeDown(errUncleared)
		}
	}
	f.plots = search.amongKnown(o).plots(news)
	if f.erase(o.life); o.life.Err() == nil {
		s.unfinished = nil
	}
	o.erasures.finish(f)
	f.mark(o.life, news)
	if f.report.Chunks > 0 {
		o.config.Log.Info("another host's erasure has been carried out here too", "chunks", f.report.Chunks)
	}
	return nil
}

// mark records an erasure that has ended in each directory that it has cleared. If nobody hears of
// the others, since no command is waiting, they are taken down, to catch up on their return.
func (f *erasure) mark(ctx context.Context, list []proto.Tombstone) {
	for _, d := range f.owner.disk.dirs {
		if d.state != down && f.cleared[d.openTier] {
			_ = f.owner.attempt(ctx, d.openTier, func(op *operation) error { return d.bury(op, list) }) // As in catchUp.
		} else if f.plots != nil {
			d.takeDown(cmp.Or(context.Cause(ctx), errUncleared))
		}
	}
}
