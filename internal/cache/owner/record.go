package owner

import (
	"context"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A record is one that the owner knows. What it says never changes in place, so that I/O and answers may share it.
type record struct {
	*proto.Record
	name proto.RecordName
	// clients counts those that have it open, and announced says that any has had.
	clients   int
	announced bool
}

// find returns the record of a name, or nil.
func (s *identities) find(name proto.RecordName) *record {
	if id := s.byStem[name.Digest.Stem()]; id != nil {
		if i := slices.IndexFunc(id.records, func(r *record) bool { return r.name == name }); i >= 0 {
			return id.records[i]
		}
	}
	return nil
}

// learn takes in a record from a tier or a peer, if its identity is of any use here. It never overrules what is known.
func (s *identities) learn(found proto.Record) {
	if name := found.Name(); s.find(name) == nil {
		id := s.obtain(found.Digest)
		// Hearsay may not push out that of other identities, so one sender cannot take all the room.
		if (id.holdings != holdings{} || id.open() || s.owner.disk.scanning()) && (s.records < proto.MaxRecords || len(id.records) > 0) {
			s.add(id, &record{Record: &found, name: name})
		}
		s.review(id)
	}
}

// add reports whether there was room, which it makes by dropping the oldest record that no client has open.
func (s *identities) add(id *identity, r *record) bool {
	if len(id.records) >= proto.MaxSplits && !s.dropUnused(id) {
		return false
	}
	if s.records >= proto.MaxRecords && !s.dropUnused(id) && (r.clients == 0 || !slices.ContainsFunc(s.sorted(), s.dropUnused)) {
		return false
	}
	id.records = append(id.records, r)
	s.records++
	s.version++
	return true
}

func (s *identities) dropUnused(id *identity) bool {
	i := slices.IndexFunc(id.records, func(r *record) bool { return r.clients == 0 })
	if i >= 0 {
		s.drop(id, id.records[i])
	}
	return i >= 0
}

func (s *identities) drop(id *identity, r *record) {
	id.records = slices.DeleteFunc(id.records, func(other *record) bool { return other == r })
	s.records--
	s.version++
}

// Announce implements proto.Session.
func (c *Client) Announce(ctx context.Context, announced proto.Record) error {
	if err := announced.Check(); err != nil {
		return err
	}
	o := c.owner
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return err
	}
	if announced.Fields = slices.Clone(announced.Fields); c.party.guest {
		o.identities.learn(announced)
		return nil
	}
	before := o.identities.find(announced.Name())
	news := announced.Described() && (before == nil || before.clients == 0)
	if err := c.open(&announced); err != nil {
		return err
	}
	c.closeRecords(proto.MaxOpenRecords)
	o.hearOthers(ctx, announced.Digest.Stem(), news)
	return nil
}

// open keeps a record until the client closes it. A client's word replaces whatever was known under that name.
func (c *Client) open(announced *proto.Record) error {
	s, name := &c.owner.identities, announced.Name()
	id, r := s.obtain(announced.Digest), s.find(name)
	defer s.review(id)
	if r == nil {
		if r = (&record{Record: announced, name: name, clients: 1, announced: true}); !s.add(id, r) {
			return fmt.Errorf("%w: clients have %d records open, or %d of this identity", proto.ErrLimit, proto.MaxRecords, proto.MaxSplits)
		}
		c.records = append(c.records, r)
		return nil
	}
	if !r.Equal(announced) {
		r.Record = announced
		s.version++
	}
	if !slices.Contains(c.records, r) {
		r.clients, r.announced = r.clients+1, true
		c.records = append(c.records, r)
	}
	id.records = append(slices.DeleteFunc(id.records, func(other *record) bool { return other == r }), r)
	return nil
}

// closeRecords leaves only so many open, the latest.
func (c *Client) closeRecords(left int) {
	s, closed := &c.owner.identities, max(len(c.records)-left, 0)
	for _, r := range c.records[:closed] {
		r.clients--
		s.review(s.byStem[r.Digest.Stem()])
	}
	c.records = slices.Delete(c.records, 0, closed)
}

// Records implements proto.Session.
func (c *Client) Records(_ context.Context, of proto.Stem) (known proto.Records, err error) {
	o := c.owner
	o.mu.Lock()
	defer o.mu.Unlock()
	if id := o.identities.byStem[of]; id != nil {
		for _, r := range id.records {
			known.List = append(known.List, *r.Record)
		}
	}
	known.Version = o.identities.version
	return known, c.usable()
}
