package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

const (
	// So many failures in a row take a tier down. A directory gets more, since its return costs a scan.
	maxBackendFailures, maxDirFailures = 3, 8
	// Stuck operations may take an eighth of the arena, and number this many in one tier.
	maxStuck = 4
)

type state int

const (
	up state = iota
	// scanning is for a directory that works, but is not all in the index yet.
	scanning
	down
)

// health is whether a tier works. While it is down its chunks are misses, and no client waits for it.
type health struct {
	state   state
	failure error
	// failures counts those since the last success.
	failures int
	// stuck is the operations that have been given up, and have not returned.
	stuck fair.Amount
	// A directory's term lasts from the start of a scan until it goes down. I/O from an earlier one adds nothing to the index.
	term    context.Context
	endTerm context.CancelCauseFunc
	// A tier that is full, or refuses writes, can still be read. It gets none until writesResume, if another can take them.
	writeFailure  error
	writeFailures int
	writesResume  time.Time

	ticker sched.Timer
	// tending counts the operations that look after it.
	tending int
	// nextSweep is when a backend is to be cleared again of what has expired.
	nextSweep moment
}

// clogged reports whether stuck operations have used up the tier's budget for them.
func (t *openTier) clogged() bool {
	return t.stuck.Parts >= maxStuck || t.stuck.Bytes > t.owner.shareBytes(8)
}

// judge counts the result of a call towards the tier's health.
func (t *openTier) judge(term context.Context, err error) {
	limit := maxBackendFailures
	if t.dir != nil {
		limit = maxDirFailures
	}
	switch {
	case term.Err() != nil || vfs.IsShortage(err) || vfs.IsFull(err) || tier.IsBusy(err):
	case err == nil || errors.Is(err, proto.ErrNotFound) || errors.Is(err, proto.ErrCorrupt):
		t.failures = 0
	default:
		if t.failures++; t.failures >= limit || t.clogged() || tier.IsOutage(err) {
			t.takeDown(err)
		}
	}
}

// judgeWrite pauses the writes of a directory that is full, and of a backend whose writes keep failing.
func (t *openTier) judgeWrite(term context.Context, err error) {
	switch {
	case t.dir != nil && !vfs.IsFull(err) || tier.IsOutage(err):
		t.judge(term, err)
	case err == nil:
		t.writeFailures = 0
	case !errors.Is(err, proto.ErrDropped):
		if t.writeFailures++; t.dir != nil || t.writeFailures >= maxBackendFailures {
			t.writeFailure, t.writesResume = err, t.owner.scheduler.Now().Add(t.owner.config.retryPause())
		}
	}
}

func (t *openTier) writesPaused() bool {
	return t.writeFailure != nil && t.owner.scheduler.Now().Before(t.writesResume)
}

func (t *openTier) takeDown(cause error) {
	if t.state == down || t.owner.life.Err() != nil {
		return
	}
	t.state, t.seen, t.nextRound = down, sightings{}, 0
	t.reportDown(cause)
	if t.dir != nil {
		t.endTerm(t.failure)
		t.dir.unindex()
	}
}

func (t *openTier) reportDown(cause error) {
	failure := fmt.Errorf("%w: %s is down: %w", proto.ErrUnavailable, t.name, cause)
	if t.failure == nil || t.failure.Error() != failure.Error() {
		t.owner.config.Log.Error(t.name+" is down, and its chunks are misses until it works again", "tier", t.level.label.String(), "error", cause)
	}
	t.failure = failure
}

// tick looks after the tier, unless the last look has not ended.
func (t *openTier) tick() {
	if t.owner.life.Err() != nil {
		return
	}
	t.ticker.Reset(t.owner.config.retryPause())
	switch {
	case t.tending > 0:
	case t.state == down && !t.clogged():
		t.endTerm(t.failure)
		t.term, t.endTerm = context.WithCancelCause(t.owner.life)
		t.tend(func(error) {}, t.revive)
	case t.state == up && t.dir != nil:
		t.tend(func(error) {}, t.dir.trim)
	case t.state == up:
		t.surveyAll()
		t.sweepExpired()
		t.hearTombstones()
	}
}

func (t *openTier) tend(giveUp func(error), body func(*operation)) {
	t.tending++
	t.owner.perform(t, 0, giveUp, func(op *operation) {
		body(op)
		t.tending--
	})
}

// revive tries a tier that is down with lookups of its own, so that no client's has to wait for it.
func (t *openTier) revive(op *operation) {
	var err error
	if preparer, ok := t.Tier.(tier.Preparer); ok {
		err = op.call(func() error { return preparer.Prepare(op.ctx, op.progress) })
	}
	// The first lookup may have to connect. The second has to be as quick as a client needs it.
	for _, within := range []time.Duration{t.owner.config.Stall, findTime} {
		if err != nil {
			break
		}
		err = op.call(func() error {
			ctx, cancel := t.owner.scheduler.WithTimeout(op.ctx, within)
			defer cancel()
			_, err := t.Find(ctx, tier.Query{Shelves: []proto.Shelf{{Ranks: 1}}, Keys: []proto.Key{{1}}})
			return cmp.Or(err, context.Cause(ctx))
		})
	}
	if err == nil && t.dir != nil {
		err = t.dir.catchUp(op) // Last, so that no erasure can begin between this and the scan.
	}
	switch inTime := op.finish(); {
	case op.term.Err() != nil:
	case tier.IsOutage(err):
		t.reportDown(err) // It may have another remedy than what took the tier down.
	case inTime && err == nil && !t.clogged():
		t.state, t.failure, t.failures, t.writeFailure, t.writeFailures = up, nil, 0, nil, 0
		t.owner.config.Log.Info(t.name+" works again", "tier", t.level.label.String())
		if t.dir != nil {
			t.dir.startScan()
		}
	}
}
