package owner

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxBackendFailures is how many failures in a row set a backend, or only its writes, aside.
const maxBackendFailures = 3

// A backend is a tier that other hosts change too. So the index has nothing
// on it: the owner asks, and remembers the answers for a while.
type backend struct {
	tier.Tier
	lane
	kind proto.Tier
	// writer is nil for a read-only tier.
	writer *writer
	seen   sightings
	meter  meter
	stats  proto.TierStats
	// finds counts the calls of Find that have not returned.
	finds int

	// failure is set while the backend is down.
	failure  error
	failures int
	// Writes have a health of their own: a tier that is full, or refuses them, can still be read.
	writeFailure  error
	writeFailures int
	writesResume  time.Time
}

// openBackends is called without the mutex, since a tier may start its sessions at once.
func (o *Owner) openBackends(ctx context.Context) error {
	env := tier.Env{Arena: o.arena, Log: o.config.Log, Connect: func() proto.Session { return o.ConnectGuest() }}
	for _, plugin := range o.config.plugins {
		opened, err := plugin.Open(ctx, env)
		if err != nil {
			return fmt.Errorf("the %v tier: %w", plugin.Kind, err)
		}
		b := &backend{Tier: opened, kind: plugin.Kind, lane: lane{name: fmt.Sprintf("the %v tier", plugin.Kind)}}
		o.mu.Lock()
		if !plugin.ReadOnly {
			b.writer = o.newWriter(b.name, int(b.kind-proto.Disk))
		}
		o.backends = append(o.backends, b)
		o.mu.Unlock()
	}
	return nil
}

// closeBackends starts closing them, and returns where their errors arrive. It needs no mutex.
func (o *Owner) closeBackends() <-chan error {
	failures := make(chan error, len(o.backends))
	for _, b := range o.backends {
		o.spawn(func() {
			if err := b.Close(); err != nil {
				failures <- fmt.Errorf("closing %s: %w", b.name, err)
			}
		})
	}
	return failures
}

// judgeBackend counts the result of a lookup or a read towards a backend's health.
func (o *Owner) judgeBackend(b *backend, err error) {
	if err == nil || errors.Is(err, proto.ErrNotFound) || errors.Is(err, proto.ErrCorrupt) {
		b.failures = 0
	} else if b.failures++; b.failures >= maxBackendFailures || o.clogged(&b.lane) {
		o.setAside(b, err)
	}
}

func (o *Owner) setAside(b *backend, cause error) {
	if b.failure != nil || o.life.Err() != nil {
		return
	}
	b.failure = fmt.Errorf("%w: %s is down: %w", proto.ErrUnavailable, b.name, cause)
	b.seen = sightings{}
	o.config.Log.Error("a tier is down, and its chunks are misses until it works again", "tier", b.kind.String(), "error", cause)
	o.spawn(func() { o.awaitReturn(b) })
}

// awaitReturn tries a backend that is down with lookups of its own, so that no client's has to wait for it.
// It takes the mutex itself.
func (o *Owner) awaitReturn(b *backend) {
	for back := false; !back; {
		select {
		case <-time.After(o.config.retryPause()):
		case <-o.life.Done():
			return
		}
		// The first call may have to connect. The second has to be as quick as a lookup needs it.
		works := o.answers(b, o.config.Stall) && o.answers(b, findTime)
		o.mu.Lock()
		if back = works && !o.clogged(&b.lane); back {
			b.failure, b.failures, b.writeFailures = nil, 0, 0
			o.config.Log.Info("a tier works again", "tier", b.kind.String())
		}
		o.unlock()
	}
}

// answers needs no mutex.
func (o *Owner) answers(b *backend, within time.Duration) bool {
	ctx, cancel := context.WithTimeout(o.life, within)
	defer cancel()
	_, err := b.Find(ctx, tier.Query{Shelves: []proto.Shelf{{Ranks: 1}}, Keys: []proto.Key{{1}}})
	return err == nil && ctx.Err() == nil
}

// refusal returns why a backend takes no writes now, if that is so.
func (b *backend) refusal() error {
	if b.failure == nil && b.writeFailures >= maxBackendFailures && time.Now().Before(b.writesResume) {
		return b.writeFailure
	}
	return b.failure
}

func (b *backend) takesWrites() bool { return b.writer != nil && b.refusal() == nil }

func (b *backend) figures() proto.TierStats {
	s := b.stats
	s.Enabled, s.Down = true, b.failure != nil
	if w := b.writer; w != nil {
		s.UnwrittenBytes, s.DroppedWrites, s.FailedWrites = w.unwrittenBytes, w.dropped, w.failed
	}
	if group, ok := b.Tier.(tier.Group); ok {
		known, down := group.Members()
		s.Members, s.MembersDown, s.MembersStale = int64(known), int64(down), group.Stale()
	}
	if capped, ok := b.Tier.(tier.Capped); ok {
		s.UsedBytes, s.CapacityBytes, s.Evictions = capped.Usage()
	}
	return s
}
