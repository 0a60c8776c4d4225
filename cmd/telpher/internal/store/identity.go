package store

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// An Identity is the chunks under one stem, however they are split. Its texts are whatever their writer chose, control characters included.
type Identity struct {
	// Digest is only the stem if there are several namespaces and no record.
	Digest string `json:"identity"`
	// Model is empty if no record or header can be read.
	Model string `json:"model"`
	Tally
	Sizes
	Written time.Time `json:"last_written"`
	// Splits counts the records that can be read. Fields is empty without any.
	Splits int               `json:"splits"`
	Fields map[string]string `json:"fields"`
	// Differs names the fields that are not the same in all identities of its model that have any.
	Differs []string `json:"differs"`

	stem proto.Stem
	// labels has each that was seen, since a model may be renamed.
	labels  []string
	entries []entry
}

func (s *Store) byStem() (runs [][]entry) {
	start := 0
	for i := range s.entries {
		if i+1 == len(s.entries) || s.entries[i+1].stem() != s.entries[i].stem() {
			runs, start = append(runs, s.entries[start:i+1]), i+1
		}
	}
	return runs
}

// Identities returns those that have a chunk in the directory, by digest and without their Sizes.
func (s *Store) Identities() []Identity {
	identities := []Identity{}
	for _, entries := range s.byStem() {
		identities = append(identities, s.describe(entries[0].stem(), entries))
	}
	markDifferences(identities)
	return identities
}

// describe reads an identity's records, and one header of each shelf.
func (s *Store) describe(stem proto.Stem, entries []entry) Identity {
	id := Identity{Digest: stem.String(), Tally: tally(entries), Fields: map[string]string{}, Differs: []string{}, stem: stem, entries: entries}
	if len(entries) > 0 && entries[0].shelf().Namespace == entries[len(entries)-1].shelf().Namespace {
		id.Digest = entries[0].shelf().Namespace.String()
	}
	for _, stored := range s.records[stem][:min(len(s.records[stem]), proto.MaxSplits)] {
		// Verify names one that cannot be read.
		if r, err := s.folder.Record(stored.Name); err == nil {
			id.adopt(r.Digest, r.Label, r.Fields)
			id.Splits++
		}
	}
	var written int64
	labelled := map[proto.Shelf]bool{}
	for _, e := range entries {
		if written = max(written, e.written()); labelled[e.shelf()] {
			continue
		}
		if header, err := s.folder.Header(e.files[0].Part); err == nil {
			id.name(header.Label)
			labelled[e.shelf()] = id.Model != ""
		}
	}
	id.Written = time.Unix(0, written)
	return id
}

// adopt takes the digest and the fields of the first record.
func (id *Identity) adopt(digest proto.Namespace, label string, fields []proto.Field) {
	if id.name(label); id.Splits > 0 {
		return
	}
	id.Digest = digest.String()
	for _, f := range fields {
		id.Fields[f.Name] = f.Value
	}
}

func (id *Identity) name(label string) {
	if id.Model = cmp.Or(id.Model, label); !slices.Contains(id.labels, label) {
		id.labels = append(id.labels, label)
	}
}

// ByModel returns the identities that have fields, of each model in the order of their names.
func ByModel(identities []Identity) (models [][]*Identity) {
	byName := map[string][]*Identity{}
	for i := range identities {
		if id := &identities[i]; len(id.Fields) > 0 {
			byName[id.Model] = append(byName[id.Model], id)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(byName)) {
		models = append(models, byName[name])
	}
	return models
}

func markDifferences(identities []Identity) {
	for _, kin := range ByModel(identities) {
		counts := map[proto.Field]int{}
		for _, id := range kin {
			for name, value := range id.Fields {
				counts[proto.Field{Name: name, Value: value}]++
			}
		}
		differs := []string{}
		for f, count := range counts {
			if count < len(kin) {
				differs = append(differs, f.Name)
			}
		}
		slices.Sort(differs)
		differs = slices.Compact(differs)
		for _, id := range kin {
			id.Differs = differs
		}
	}
}

// Find returns the one identity that has this model, or whose digest starts like this.
func (s *Store) Find(name string) (Identity, error) {
	matches, err := s.match(name, s.Identities())
	if err == nil {
		err = OnlyOne(name, matches)
	}
	if err != nil {
		return Identity{}, err
	}
	return matches[0], nil
}

// FindAll returns every identity that fits, in the directory or only with an owner. It is an error if none does.
func (s *Store) FindAll(name string, owners *Owners) ([]Identity, error) {
	identities, places := s.Identities(), map[proto.Stem]int{}
	for i, id := range identities {
		places[id.stem] = i
	}
	for _, held := range owners.identities {
		stem := held.Digest.Stem()
		i, listed := places[stem]
		if !listed && held.RAMBytes+held.DiskBytes == 0 {
			continue
		} else if !listed {
			i, identities = len(identities), append(identities, s.describe(stem, nil))
			places[stem] = i
		}
		if id := &identities[i]; held.Splits > 0 || len(id.entries) == 0 {
			id.adopt(held.Digest, held.Label, held.Fields)
			id.Splits = max(id.Splits, int(held.Splits))
		} else {
			id.name(held.Label)
		}
	}
	matches, err := s.match(name, identities)
	// A record that has outlived its chunks makes no name ambiguous.
	if err != nil {
		identities = nil
		for _, stem := range s.recordStems() {
			if _, listed := places[stem]; !listed {
				identities = append(identities, s.describe(stem, nil))
			}
		}
		return s.match(name, identities)
	}
	return matches, nil
}

func (s *Store) match(name string, identities []Identity) (matches []Identity, err error) {
	digits := strings.ToLower(name)
	for _, id := range identities {
		// Without a record, only the stem of a digest is known.
		stemmed := id.Splits == 0 && len(digits) == 2*len(proto.Namespace{}) && strings.HasPrefix(digits, id.stem.String())
		if id.Digest == name || stemmed {
			return []Identity{id}, nil
		}
		if name != "" && (slices.Contains(id.labels, name) || strings.HasPrefix(id.Digest, digits)) {
			matches = append(matches, id)
		}
	}
	if len(matches) == 0 {
		return nil, proto.Invalidf("%q has no identity or model %q; `telpher store ls` lists those it has", s.folder.Dir(), name)
	}
	return matches, nil
}

// PreferModel keeps those of the matches that have the name as their model's, if there are any. A name such as "7b" or "e5" starts others' digests too.
func PreferModel(name string, matches []Identity) []Identity {
	if named := slices.DeleteFunc(slices.Clone(matches), func(id Identity) bool { return !slices.Contains(id.labels, name) }); len(named) > 0 {
		return named
	}
	return matches
}

// OnlyOne refuses a name that fits several identities.
func OnlyOne(name string, matches []Identity) error {
	if len(matches) == 1 {
		return nil
	}
	var names []string
	for _, id := range matches {
		names = append(names, fmt.Sprintf("%s (%q)", id.Digest, id.Model))
	}
	return proto.Invalidf("%q could be any of %s; give one digest", name, strings.Join(names, ", "))
}
