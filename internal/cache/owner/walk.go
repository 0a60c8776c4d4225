package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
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
			if t.level.label != proto.Peer {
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

// isCalled reports whether a label is a model's name, which it may have cut short.
func isCalled(label, model string) bool {
	return label == model || len(model) > proto.MaxLabelBytes && label == strings.ToValidUTF8(model[:proto.MaxLabelBytes], "")
}

func namesModel(r *proto.Record, model string) bool {
	return isCalled(r.Label, model) || slices.Contains(r.Fields, proto.Field{Name: "model", Value: model})
}

// resolveKnown adds the identities that the owner knows by a selection's Model.
func (o *Owner) resolveKnown(of proto.Selection) proto.Selection {
	if of.Model == "" {
		return of
	}
	of.Stems = slices.Clone(of.Stems)
	named := func(r *record) bool { return namesModel(r.Record, of.Model) }
	for _, id := range o.identities.sorted() {
		if isCalled(id.label, of.Model) || slices.ContainsFunc(id.records, named) {
			of.Stems = append(of.Stems, id.namespace.Stem())
		}
	}
	return of
}

// resolve also adds those that only a tier's records or headers name. It tells failed of each tier that it could not look through.
func (o *Owner) resolve(ctx context.Context, of proto.Selection, failed func(*openTier, error)) proto.Selection {
	if of.Model == "" {
		return of
	}
	of = o.resolveKnown(of)
	for _, t := range o.tiers.all {
		if _, walks := t.Tier.(tier.Walker); !walks {
			continue
		}
		err, search := t.failure, &modelSearch{tier: t, model: of.Model, stems: slices.Clone(of.Stems), met: map[proto.Stem]bool{}}
		if t.state != down {
			err = o.attempt(ctx, t, func(op *operation) error {
				return t.walk(op, proto.Selection{Tenant: of.Tenant}, func(file tier.Stored) error { return search.visit(op, file.Part) })
			})
		}
		if err != nil {
			failed(t, fmt.Errorf("looking for the model: %w", err))
		}
		search.mu.Lock()
		of.Stems = slices.Clone(search.stems)
		search.mu.Unlock()
	}
	return of
}

// A modelSearch finds a model's identities in one tier. It needs only its own mutex.
type modelSearch struct {
	tier  *openTier
	model string

	mu    sync.Mutex
	stems []proto.Stem
	met   map[proto.Stem]bool
}

// visit reads an identity's records once, and a header of each of its chunks until one matches: any of them may have another label.
func (s *modelSearch) visit(op *operation, part proto.Part) (err error) {
	stem, named := part.Shelf.Namespace.Stem(), false
	s.mu.Lock()
	found, met := slices.Contains(s.stems, stem), s.met[stem]
	s.met[stem] = true
	if s.mu.Unlock(); found || met && part.Rank > 0 {
		return nil
	}
	if !met && s.tier.recorder != nil {
		named, err = s.inRecords(op, stem)
	}
	if !named {
		header, failure := s.tier.describe(op, part)
		named, err = header != nil && isCalled(header.Label, s.model), cmp.Or(err, failure)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if named && !slices.Contains(s.stems, stem) {
		s.stems = append(s.stems, stem)
	}
	return err
}

func (s *modelSearch) inRecords(op *operation, stem proto.Stem) (bool, error) {
	listed, err := s.tier.recorder.ListRecords(op.ctx, &stem)
	for _, stored := range listed {
		op.progress()
		switch r, failure := s.tier.recorder.ReadRecord(op.ctx, stored.Name); {
		case failure == nil && namesModel(&r, s.model):
			return true, nil
		case failure != nil && !errors.Is(failure, proto.ErrNotFound) && !errors.Is(failure, proto.ErrCorrupt):
			return false, failure
		}
	}
	return false, err
}
