package owner

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// Reads may fill a quarter of the arena at a time, and no more than this from one tier.
	maxReadingBytes = 1 << 30
	maxReadings     = 64
	// maxFinds bounds the lookups that one tier works on. Further ones do without it.
	maxFinds = 256
)

// tiers is everything behind the arena, in the order in which loads try it.
type tiers struct {
	owner   *Owner
	levels  []*level
	all     []*openTier
	writers []*writer
}

// A level is the tiers under one label, of which a part goes to one: all directories, or one backend.
type level struct {
	habits
	owner *Owner
	label proto.Tier
	name  string
	tiers []*openTier
	stats proto.TierStats
	meter meter
}

// local reports whether its tiers are in the index.
func (v *level) local() bool { return v.tiers[0].dir != nil }

// An openTier is a tier with its own share of each budget, so that one which is slow does not hold up the others.
type openTier struct {
	tier.Tier
	health
	filings
	surveys
	hearings
	owner *Owner
	level *level
	name  string
	// dir is nil for a backend. Other hosts change that too, so the owner asks it, and remembers the answers for a while.
	dir  *directory
	seen sightings

	loads        line
	reads, finds fair.Budget[*party]
	writings     int
}

// shareBytes returns one tier's share of a fraction of the arena.
func (o *Owner) shareBytes(divisor int64) int64 {
	return o.config.RAMBytes / divisor / int64(len(o.config.Dirs)+len(o.config.plugins))
}

func (s *tiers) addLevel(label proto.Tier, name string, readOnly bool) *level {
	v := &level{habits: habitsOf[label], owner: s.owner, label: label, name: name}
	if s.levels = append(s.levels, v); !readOnly {
		s.writers = append(s.writers, newWriter(v, len(s.writers)))
	}
	return v
}

func (s *tiers) add(v *level, name string, opened tier.Tier) *openTier {
	o := s.owner
	t := &openTier{Tier: opened, owner: o, level: v, name: name}
	t.recorder, _ = opened.(tier.Recorder)
	t.filed = map[proto.RecordName]*filing{}
	t.reads.Limit = fair.Amount{Parts: maxReadings, Bytes: min(o.shareBytes(4), maxReadingBytes)}
	t.finds.Limit = fair.Amount{Parts: maxFinds}
	t.term, t.endTerm = context.WithCancelCause(o.life)
	t.ticker = o.after(o.config.retryPause(), t.tick)
	v.tiers, s.all = append(v.tiers, t), append(s.all, t)
	return t
}

func (s *tiers) open(ctx context.Context) error {
	o := s.owner
	failures, err := o.disk.open(ctx)
	if err != nil {
		return err
	}
	env := tier.Env{Host: host{o}, Arena: o.arena, Log: o.config.Log, Scheduler: o.scheduler, Connect: func() proto.Session { return o.ConnectGuest() }}
	for _, plugin := range o.config.plugins {
		env.Keys, env.TTL, env.Resuming = o.config.Keys, o.tenants.ttl, o.config.Resuming
		var opened tier.Tier
		var err error
		name := fmt.Sprintf("the %v tier", plugin.Kind)
		if o.outside(func() { opened, err = plugin.Open(ctx, env) }); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		s.add(s.addLevel(plugin.Kind, name, plugin.ReadOnly), name, opened)
	}
	return o.disk.start(ctx, failures)
}

// close closes the directories or the backends, and waits for all tasks until its patience ends.
func (s *tiers) close(local bool, patience time.Duration) (err error) {
	o := s.owner
	failures := make(chan error, len(s.all))
	var closers sched.Group
	for _, t := range s.all {
		if t.ticker.Stop(); t.level.local() == local {
			o.arena.Retain()
			closers.Go(o.scheduler, func() {
				defer o.arena.Release()
				if err := t.Close(); err != nil {
					failures <- fmt.Errorf("closing %s: %w", t.name, err)
				}
			})
		}
	}
	o.outside(func() {
		ctx, cancel := o.scheduler.WithTimeout(context.Background(), patience)
		defer cancel()
		if err = closers.Wait(ctx, o.scheduler); err == nil && !local {
			err = o.tasks.Wait(ctx, o.scheduler)
		}
	})
	if err != nil {
		err = fmt.Errorf("some I/O has not returned, and the arena stays mapped until it does: %w", err)
	}
	for len(failures) > 0 {
		err = errors.Join(err, <-failures)
	}
	return err
}

// mustAsk reports whether the tier may have parts that the index lacks. Backends count only if remote is set.
func (t *openTier) mustAsk(remote bool) bool {
	return t.state == scanning || t.state == up && t.dir == nil && remote
}

// observe reports how long a read or a write took. A backend's stages are prefixed with its label.
func (v *level) observe(stage Stage, timing proto.Timing) {
	if !v.local() {
		v.owner.config.Observe(Stage(v.label.String())+"_"+stage, timing.IO+timing.Checksum)
		return
	}
	v.owner.config.Observe(stage, timing.IO)
	v.owner.config.Observe(StageChecksum, timing.Checksum)
}
