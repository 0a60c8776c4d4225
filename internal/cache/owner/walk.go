package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	// walkers is how many parts of a tier are looked at, or removed, at once.
	walkers = 16
	// A walk goes on past so many parts that fail.
	maxWalkFailures = 64
)

// walk calls visit, outside and on several tasks, for each part of a tier that a selection covers.
func (t *openTier) walk(op *operation, of proto.Selection, visit func(tier.Stored) error) error {
	var mu sync.Mutex
	var first error
	failures := 0
	one := func(file tier.Stored) error {
		op.progress()
		err := visit(file)
		mu.Lock()
		defer mu.Unlock()
		if first, failures = cmp.Or(first, err), failures+count(err != nil); failures > maxWalkFailures {
			return first
		}
		return context.Cause(op.ctx)
	}
	err := op.call(func() error {
		return t.Tier.(tier.Browser).Walk(op.ctx, of, op.progress, func(files []tier.Stored) error {
			// A peer has gone by the names that it knows.
			if !t.level.ofHosts {
				files = slices.DeleteFunc(files, func(file tier.Stored) bool { return !of.Covers(file.Part.Shelf) })
			}
			return sched.Each(t.owner.scheduler, len(files), walkers, func(i int) error { return one(files[i]) })
		})
	})
	if err = cmp.Or(err, first); tier.IsOutage(err) {
		t.judge(op.term, err) // It may work again only once it has been prepared afresh.
	}
	return err
}

// describe returns nil for a part that has gone or is damaged. It needs no mutex.
func (t *openTier) describe(op *operation, part proto.Part) (*format.Header, error) {
	header, err := t.Tier.(tier.Browser).Describe(op.ctx, part)
	if errors.Is(err, proto.ErrNotFound) || errors.Is(err, proto.ErrCorrupt) {
		return nil, nil
	}
	return header, err
}

// walk erases from one tier.
func (f *erasure) walk(op *operation, t *openTier) error {
	var mu sync.Mutex
	var erased proto.Erased
	walker := t.Tier.(tier.Walker)
	err := t.walk(op, f.Selection, func(file tier.Stored) error {
		if !f.Covers(file.Part.Shelf) {
			return nil
		} else if f.Expired {
			if header, err := t.describe(op, file.Part); header == nil || !f.owner.hasExpired(header, file) {
				return err
			}
		}
		if err := walker.Erase(op.ctx, file); err != nil {
			return err
		}
		mu.Lock()
		defer mu.Unlock()
		erased.Chunks, erased.Bytes = erased.Chunks+int64(count(file.Part.Rank == 0)), erased.Bytes+file.Bytes
		return nil
	})
	f.report.Add("", erased)
	return cmp.Or(err, op.call(func() error { return walker.Settle(op.progress) }))
}

// countFormat1 reads the headers of the chunks without a tenant. A namespace with tokens is of a later release, and needs only one read.
func (f *erasure) countFormat1(op *operation, t *openTier) error {
	var mu sync.Mutex
	var found int64
	later := map[proto.Namespace]bool{}
	err := t.walk(op, proto.Selection{Stems: f.Stems, Model: f.Model, Tenant: new(proto.Tenant)}, func(file tier.Stored) error {
		mu.Lock()
		skipped := file.Part.Rank > 0 || later[file.Part.Shelf.Namespace]
		if mu.Unlock(); skipped {
			return nil
		}
		header, err := t.describe(op, file.Part)
		mu.Lock()
		defer mu.Unlock()
		if header != nil && header.Format1 {
			found++
		} else if header != nil && header.Form.Tokens != 0 {
			later[file.Part.Shelf.Namespace] = true
		}
		return err
	})
	if f.report.Format1Chunks += found; err != nil {
		return fmt.Errorf("counting the chunks of format 1: %w", err)
	}
	return nil
}
