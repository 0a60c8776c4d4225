package proto

import (
	"cmp"
	"slices"
)

// MaxTombstones is how many are kept, the latest.
const MaxTombstones = 4096

// A Plot is the chunks of one tenant or all, in one identity or all.
type Plot struct {
	OneTenant, OneStem bool
	Tenant             Tenant
	Stem               Stem
}

// PlotsOf returns the four that have a shelf.
func PlotsOf(shelf Shelf) [4]Plot {
	tenant, stem := shelf.Tenant, shelf.Namespace.Stem()
	return [4]Plot{{}, {OneTenant: true, Tenant: tenant}, {OneStem: true, Stem: stem}, {OneTenant: true, Tenant: tenant, OneStem: true, Stem: stem}}
}

// Plots returns those that make up a selection, whose Model has been resolved.
func (s *Selection) Plots() (plots []Plot) {
	var p Plot
	if s.Tenant != nil {
		p.OneTenant, p.Tenant = true, *s.Tenant
	}
	if !s.ByIdentity() {
		return []Plot{p}
	}
	for _, p.Stem = range s.Stems {
		p.OneStem = true
		plots = append(plots, p)
	}
	return plots
}

// A Tombstone tells hosts and drives that were away of an erasure.
type Tombstone struct {
	Plot
	// Time is in Unix nanoseconds. It only tells the later erasure of a plot from the earlier, and is compared with no chunk's.
	Time int64
	// ForPeers says that the erasure was for a whole group, whose hosts tell each other of it.
	ForPeers bool
}

// Latest returns the one of each plot and kind, the newest first and within the limit, and then the rest.
func Latest(all []Tombstone) (latest, rest []Tombstone) {
	met := map[Tombstone]bool{}
	for _, t := range slices.SortedFunc(slices.Values(all), func(a, b Tombstone) int {
		return cmp.Or(cmp.Compare(b.Time, a.Time), slices.Compare(a.Tenant[:], b.Tenant[:]), slices.Compare(a.Stem[:], b.Stem[:]))
	}) {
		if kind := (Tombstone{Plot: t.Plot, ForPeers: t.ForPeers}); !met[kind] && len(latest) < MaxTombstones {
			latest, met[kind] = append(latest, t), true
		} else {
			rest = append(rest, t)
		}
	}
	return latest, rest
}
