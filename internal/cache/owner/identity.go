package owner

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

// identities has each one that has a part in the arena, a file in the index, or a client that has announced it.
type identities struct {
	owner  *Owner
	byStem map[proto.Stem]*identity
	// records counts those of all, and version changes with any.
	records int
	version uint64
	// heard is raised when a tier has told its records.
	heard sched.Signal
}

// An identity is the books on one stem.
type identity struct {
	holdings
	usage
	// namespace and label came with its parts, and stand in for a record.
	namespace proto.Namespace
	label     string
	// shelves are the first proto.MaxGroups to have had a whole chunk, without their tenants.
	shelves []proto.Shelf
	// records has the latest to be announced or found last.
	records []*record
}

// holdings are what the entries of an identity add up to.
type holdings struct{ chunks, parts, files, ramBytes, diskBytes int64 }

func (h holdings) plus(more holdings) holdings {
	return holdings{h.chunks + more.chunks, h.parts + more.parts, h.files + more.files, h.ramBytes + more.ramBytes, h.diskBytes + more.diskBytes}
}

func (id *identity) open() bool {
	return slices.ContainsFunc(id.records, func(r *record) bool { return r.clients > 0 })
}

func (s *identities) obtain(n proto.Namespace) *identity {
	id := s.byStem[n.Stem()]
	if id == nil {
		id = &identity{namespace: n}
		s.byStem[n.Stem()] = id
	}
	return id
}

// count follows a change to an entry, for its tenant too. label may be empty.
func (s *identities) count(e *entry, label string, change holdings) {
	shelf := e.shelf.Value()
	id, a := s.obtain(shelf.Namespace), s.owner.tenants.find(shelf.Tenant)
	id.holdings, id.label, a.holdings = id.plus(change), cmp.Or(id.label, label), a.plus(change)
	if shelf.Tenant = (proto.Tenant{}); change.chunks > 0 && len(id.shelves) < proto.MaxGroups && !slices.Contains(id.shelves, shelf) {
		id.shelves = append(id.shelves, shelf)
	}
	s.review(id)
}

// review forgets an identity that has nothing left and that no client has open. A scan may yet bring the files of one with records.
func (s *identities) review(id *identity) {
	if id.holdings != (holdings{}) || id.open() || len(id.records) > 0 && s.owner.disk.scanning() {
		return
	}
	for len(id.records) > 0 {
		s.drop(id, id.records[0])
	}
	delete(s.byStem, id.namespace.Stem())
}

func (s *identities) reviewAll() {
	for _, id := range s.byStem {
		s.review(id)
	}
}

// sorted is for whatever depends on the order, which a seed has to replay.
func (s *identities) sorted() []*identity {
	return slices.SortedFunc(maps.Values(s.byStem), func(a, b *identity) int { return slices.Compare(a.namespace[:], b.namespace[:]) })
}

// Identities returns them in the order of their stems. directory is as in an Erasure.
func (o *Owner) Identities(directory uint64) (list []proto.Identity, err error) {
	if _, err := o.disk.named(directory); err != nil {
		return nil, err
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, id := range o.identities.sorted() {
		listed := proto.Identity{
			Digest: id.namespace, Label: id.name(), Splits: int64(len(id.records)), Open: id.open(),
			Chunks: id.chunks, RAMBytes: id.ramBytes, DiskBytes: id.diskBytes,
		}
		if r := id.mostTrusted(); r != nil {
			listed.Digest, listed.Fields = r.Digest, r.Fields
		}
		list = append(list, listed)
	}
	return list, nil
}

// name returns what people know the identity by, which may be empty.
func (id *identity) name() string {
	if r := id.mostTrusted(); r != nil && r.Label != "" {
		return r.Label
	}
	return id.label
}

// mostTrusted returns the latest record that a client has open, or else the latest, or nil.
func (id *identity) mostTrusted() (best *record) {
	for _, r := range id.records {
		if best == nil || r.clients > 0 || best.clients == 0 {
			best = r
		}
	}
	return best
}

// Identities implements proto.Session.
func (c *Client) Identities(_ context.Context, directory uint64) ([]proto.Identity, error) {
	return c.owner.Identities(directory)
}
