package owner

import (
	"errors"
	"math"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// loadMargin is how long a chunk has to live on for a lookup that holds it, so that its load finds it.
	loadMargin = time.Second
	// longAgo is an expiry that no clock is before.
	longAgo = 1
	// firstSweep is when a backend is first cleared, since a server may never run for its whole interval.
	firstSweep = time.Hour
)

var errExpiring = errors.New("it has just expired")

// expiries has when each entry's time is up: the earliest that any of its parts came with.
type expiries struct {
	alarm
	// unix is 0 for none. earliest has for each of its pages a time that none of them is before.
	unix     column[uint32]
	earliest []int64
	// met is set once anything has had an expiry, or may have. Until then the backends are spared looking for any.
	met      bool
	sweeping bool
}

func newExpiries(o *Owner) expiries {
	x := expiries{alarm: newAlarm(o, func(now int64) { o.expiries.sweep(now) }), met: o.config.TTL+o.config.DefaultQuota.TTL > 0}
	for _, q := range o.config.Quotas {
		x.met = x.met || q.TTL > 0
	}
	return x
}

// shortest returns the lesser of two limits, of which 0 is none.
func shortest[T ~int64](a, b T) T {
	if a == 0 || b != 0 && b < a {
		return b
	}
	return a
}

// after returns the expiry of what is to live for so long from now.
func (x *expiries) after(ttl time.Duration) int64 {
	if ttl == 0 {
		return 0
	}
	return x.owner.unixAfter(ttl)
}

// limit has an entry that is not empty expire no later than a time.
func (x *expiries) limit(e *entry, expiry int64) {
	if expiry == 0 {
		return
	}
	expiry = shortest(min(max(expiry, 1), math.MaxUint32), int64(x.unix.get(e.ref)))
	*x.unix.at(e.ref), x.met = uint32(expiry), true
	for len(x.earliest) < len(x.unix) {
		x.earliest = append(x.earliest, never)
	}
	x.earliest[e.ref/slabEntries] = min(x.earliest[e.ref/slabEntries], expiry)
	x.noLaterThan(expiry)
}

// limitByFile applies the tenant's time to live to a file that was written with a longer one, or none.
func (x *expiries) limitByFile(e *entry, file tier.Stored) {
	if x.limit(e, file.Expiry); x.owner.tenants.of(e).TTL > 0 {
		x.limit(e, time.Unix(0, file.Modified).Add(x.owner.tenants.of(e).TTL).Unix()+1)
	}
}

// hasExpired is for a part in a backend. One without an expiry is at least as old as its file's time. It needs no mutex.
func (o *Owner) hasExpired(header *format.Header, file tier.Stored) bool {
	if header.Form.Expiry == 0 {
		header.Form.Expiry = tier.TTL(o.tenants.ttl).Limit(file.Part, 0, time.Unix(0, file.Modified))
	}
	return header.Expired(o.scheduler.Now())
}

func (x *expiries) clear(e *entry) {
	if x.unix.get(e.ref) != 0 {
		*x.unix.at(e.ref) = 0
	}
}

// by reports whether an entry, which may be nil, has expired at a Unix time.
func (x *expiries) by(e *entry, unix int64) bool {
	return e != nil && x.unix.get(e.ref) != 0 && int64(x.unix.get(e.ref)) <= unix
}

// overdue is for one that the next sweep will take.
func (x *expiries) overdue(e *entry) bool {
	return x.due != never && x.by(e, x.owner.scheduler.Now().Unix())
}

// formOf returns a part's form as it leaves the owner.
func (o *Owner) formOf(e *entry, r *resident) proto.Form {
	form := r.form()
	form.Expiry = int64(o.expiries.unix.get(e.ref))
	return form
}

// sweep erases what has expired, a slab at a time. What has I/O under way is left to the next.
func (x *expiries) sweep(now int64) {
	if x.sweeping {
		return
	}
	x.sweeping = true
	for slab := 0; slab < len(x.earliest) && x.owner.life.Err() == nil; slab++ {
		if x.earliest[slab] <= now {
			x.sweepSlab(slab, now)
			x.owner.outside(func() {})
		}
	}
	x.sweeping = false
	x.reset(slices.Min(x.earliest))
}

func (x *expiries) sweepSlab(slab int, now int64) {
	o := x.owner
	defer o.departures.because(proto.WasExpired)()
	removals := make([][]removal, len(o.disk.dirs))
	x.earliest[slab] = never
	for i, expiry := range x.unix[slab] {
		switch e := o.index.at(uint32(slab*slabEntries + i)); {
		case expiry == 0:
		case int64(expiry) > now || e.hasRunningIO():
			x.earliest[slab] = min(x.earliest[slab], int64(expiry))
		default:
			if e.onDisk != 0 {
				removals[e.dir] = append(removals[e.dir], o.disk.takeFiles(e))
			}
			o.ram.empty(e)
		}
	}
	for _, files := range removals {
		if len(files) > 0 {
			o.disk.startRemoval(files)
		}
	}
}

// sweepExpired is a backend's part of a tick. No index knows its parts, so their headers are read.
func (t *openTier) sweepExpired() {
	if _, walks := t.Tier.(tier.Walker); !walks || !t.owner.expiries.met || t.now() < max(t.nextSweep, firstSweep) {
		return
	}
	t.nextSweep = t.now() + t.level.sweep
	f := &erasure{Erasure: proto.Erasure{Expired: true}, owner: t.owner}
	t.owner.perform(t, 0, func(error) {}, func(op *operation) {
		if err := f.walk(op, t); err != nil && t.owner.life.Err() == nil {
			t.owner.config.Log.Warn("expired chunks stay in "+t.name+", where they are misses", "error", err)
		}
	})
}
