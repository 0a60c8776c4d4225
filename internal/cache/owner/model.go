package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// A modelSearch finds the identities of some models, which a label or a record's field names. It needs only its own mutex.
type modelSearch struct {
	mu sync.Mutex
	// found has each of the models from the start.
	found map[proto.ModelTag]map[proto.Stem]bool
}

func searchForModel(name string) *modelSearch {
	return &modelSearch{found: map[proto.ModelTag]map[proto.Stem]bool{proto.ModelTagOf(name): {}}}
}

// searchForModelsOf is for those that some tombstones name, which may be none.
func searchForModelsOf(list []proto.Tombstone) *modelSearch {
	s := &modelSearch{found: map[proto.ModelTag]map[proto.Stem]bool{}}
	for _, t := range list {
		if t.OneModel {
			s.found[t.Model] = map[proto.Stem]bool{}
		}
	}
	return s
}

func (s *modelSearch) noteName(stem proto.Stem, name string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if stems := s.found[proto.ModelTagOf(name)]; stems != nil {
		stems[stem] = true
	}
}

func (s *modelSearch) noteRecord(r *proto.Record) {
	s.noteName(r.Digest.Stem(), r.Label)
	if i := slices.IndexFunc(r.Fields, func(f proto.Field) bool { return f.Name == "model" }); i >= 0 {
		s.noteName(r.Digest.Stem(), r.Fields[i].Value)
	}
}

// settled reports whether an identity has been found under all the names.
func (s *modelSearch) settled(stem proto.Stem) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, stems := range s.found {
		if !stems[stem] {
			return false
		}
	}
	return true
}

func (s *modelSearch) stems(model proto.ModelTag) []proto.Stem {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.SortedFunc(maps.Keys(s.found[model]), func(a, b proto.Stem) int { return slices.Compare(a[:], b[:]) })
}

// widen adds what has been found of a selection's Model.
func (s *modelSearch) widen(of proto.Selection) proto.Selection {
	more := slices.DeleteFunc(s.stems(proto.ModelTagOf(of.Model)), func(stem proto.Stem) bool { return slices.Contains(of.Stems, stem) })
	of.Stems = slices.Concat(of.Stems, more)
	return of
}

// plots returns those of the tombstones, with the identities that have been found in place of each model.
func (s *modelSearch) plots(list []proto.Tombstone) plots {
	set := make(plots, len(list))
	for _, t := range list {
		if !t.OneModel {
			set[t.Plot] = true
			continue
		}
		for _, stem := range s.stems(t.Model) {
			set[t.Within(stem)] = true
		}
	}
	return set
}

// amongKnown needs the owner's mutex.
func (s *modelSearch) amongKnown(o *Owner) *modelSearch {
	for stem, id := range o.identities.byStem {
		s.noteName(stem, id.label)
		for _, r := range id.records {
			s.noteRecord(r.Record)
		}
	}
	return s
}

func (s *modelSearch) inEstate(e *Estate) *modelSearch {
	for stem, label := range e.Labels {
		s.noteName(stem, label)
	}
	for i := range e.Records {
		s.noteRecord(&e.Records[i])
	}
	return s
}

// inTier reads each identity's records once, and a header of each of its chunks until it is settled: any of them may have another label.
// It needs the owner's mutex. tenant may be nil.
func (s *modelSearch) inTier(op *operation, t *openTier, tenant *proto.Tenant) error {
	if len(s.found) == 0 {
		return nil
	}
	var met sync.Map
	return t.walk(op, proto.Selection{Tenant: tenant}, func(file tier.Stored) (err error) {
		stem := file.Part.Shelf.Namespace.Stem()
		_, again := met.LoadOrStore(stem, true)
		if !again && t.recorder != nil && !s.settled(stem) {
			err = s.inRecords(op, t.recorder, stem)
		}
		if again && file.Part.Rank > 0 || s.settled(stem) {
			return err
		}
		header, failure := t.describe(op, file.Part)
		if header != nil {
			s.noteName(stem, header.Label)
		}
		return cmp.Or(err, failure)
	})
}

func (s *modelSearch) inRecords(op *operation, from tier.Recorder, stem proto.Stem) error {
	listed, err := from.ListRecords(op.ctx, &stem)
	for i := 0; i < len(listed) && !s.settled(stem); i++ {
		op.progress()
		if r, failure := from.ReadRecord(op.ctx, listed[i].Name); failure == nil {
			s.noteRecord(&r)
		} else if !errors.Is(failure, proto.ErrNotFound) && !errors.Is(failure, proto.ErrCorrupt) {
			return failure
		}
	}
	return err
}

// resolveKnown adds the identities that the owner knows by a selection's Model.
func (o *Owner) resolveKnown(of proto.Selection) proto.Selection {
	if of.Model == "" {
		return of
	}
	return searchForModel(of.Model).amongKnown(o).widen(of)
}

// resolve also adds those that only a tier's records or headers name. It tells failed of each tier that it could not look through.
func (o *Owner) resolve(ctx context.Context, of proto.Selection, failed func(*openTier, error)) proto.Selection {
	if of.Model == "" {
		return of
	}
	search := searchForModel(of.Model).amongKnown(o)
	for _, stem := range of.Stems {
		search.noteName(stem, of.Model)
	}
	for _, t := range o.tiers.all {
		if _, walks := t.Tier.(tier.Walker); !walks {
			continue
		}
		err := t.failure
		if t.state != down {
			err = o.attempt(ctx, t, func(op *operation) error { return search.inTier(op, t, of.Tenant) })
		}
		if err != nil {
			failed(t, fmt.Errorf("looking for the model: %w", err))
		}
	}
	return search.widen(of)
}
