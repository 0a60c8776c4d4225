package proto

import (
	"cmp"
	"crypto/sha256"
	"slices"
)

// MaxTombstones is how many are kept, the latest.
const MaxTombstones = 4096

// A ModelTag stands for a model's name.
type ModelTag [8]byte

// ModelTagOf goes by as much of the name as fits a label.
func ModelTagOf(name string) ModelTag {
	sum := sha256.Sum256([]byte(LabelOf(name)))
	return ModelTag(sum[:])
}

// A Plot is the chunks of one tenant or all, in one identity, in those of one model, or in all.
type Plot struct {
	OneTenant, OneStem, OneModel bool
	Tenant                       Tenant
	Stem                         Stem
	Model                        ModelTag
}

// Within returns the plot's tenants in one identity.
func (p Plot) Within(stem Stem) Plot {
	return Plot{OneTenant: p.OneTenant, Tenant: p.Tenant, OneStem: true, Stem: stem}
}

// PlotsOf returns the four that have a shelf, whatever its model.
func PlotsOf(shelf Shelf) [4]Plot {
	tenant, stem := shelf.Tenant, shelf.Namespace.Stem()
	return [4]Plot{{}, {OneTenant: true, Tenant: tenant}, {OneStem: true, Stem: stem}, {OneTenant: true, Tenant: tenant, OneStem: true, Stem: stem}}
}

// Plots returns those that make up a selection, whose Model has been resolved. That has one too, for identities that only other hosts know.
func (s *Selection) Plots() (plots []Plot) {
	var p Plot
	if s.Tenant != nil {
		p.OneTenant, p.Tenant = true, *s.Tenant
	}
	if !s.ByIdentity() {
		return []Plot{p}
	}
	for _, stem := range s.Stems {
		plots = append(plots, p.Within(stem))
	}
	if s.Model != "" {
		p.OneModel, p.Model = true, ModelTagOf(s.Model)
		plots = append(plots, p)
	}
	return plots
}

// A Tombstone tells hosts and drives that were away of an erasure.
type Tombstone struct {
	Plot
	// Time is in Unix nanoseconds. It only tells erasures apart, and says which are dropped at the limit. A later one does not
	// stand for an earlier one of its plot, since it may have come from a clock that runs ahead.
	Time int64
	// ForPeers says that the erasure was for a whole group, whose hosts tell each other of it.
	ForPeers bool
}

// Latest returns each once: the newest first and within the limit, and then the rest.
func Latest(all []Tombstone) (latest, rest []Tombstone) {
	met := make(map[Tombstone]bool, len(all))
	for _, t := range all {
		if !met[t] {
			latest, met[t] = append(latest, t), true
		}
	}
	slices.SortFunc(latest, func(a, b Tombstone) int {
		return cmp.Or(cmp.Compare(b.Time, a.Time), slices.Compare(a.Tenant[:], b.Tenant[:]), slices.Compare(a.Stem[:], b.Stem[:]))
	})
	kept := min(len(latest), MaxTombstones)
	return latest[:kept:kept], latest[kept:]
}
