package owner

import (
	"math/bits"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// The owner remembers one departure for so many bytes of its tiers, within these bounds.
	bytesPerDeparture               = 256 << 10
	fewestDepartures, maxDepartures = 1 << 12, 1 << 20
	causeMask                       = 0xf
	// A miss looks at so many identities at most, and for its key in so many of them.
	maxCompared, maxSearched = 64, 4
)

// departures remembers why chunks have left, in a table where a later one may take an earlier one's place.
type departures struct {
	owner *Owner
	// A slot has bits of a hash, and a proto.Miss in causeMask.
	slots []uint32
	// cause, unless it is NoMiss, is why the chunks leave that do so now.
	cause proto.Miss
	// misses counts the lookups by what they were told.
	misses [proto.Misses]int64
}

// because sets the cause until the result is called, which has to be before the mutex is given up.
func (d *departures) because(cause proto.Miss) (restore func()) {
	before := d.cause
	d.cause = cause
	return func() { d.cause = before }
}

func (d *departures) note(hash uint64, cause proto.Miss) {
	if d.slots == nil {
		wanted := (d.owner.config.RAMBytes + d.owner.config.CapacityBytes) / bytesPerDeparture
		d.slots = make([]uint32, 1<<bits.Len64(uint64(min(max(wanted, fewestDepartures), maxDepartures)-1)))
	}
	d.slots[hash&uint64(len(d.slots)-1)] = uint32(hash>>32)&^causeMask | uint32(cause)
}

func (d *departures) recall(hash uint64) proto.Miss {
	if d.slots != nil {
		if slot := d.slots[hash&uint64(len(d.slots)-1)]; (slot^uint32(hash>>32))&^causeMask == 0 {
			return proto.Miss(slot & causeMask)
		}
	}
	return proto.NoMiss
}

// explain says why the lookup's first miss is one.
func (l *lookup) explain() proto.Miss {
	o, k := l.owner, len(l.tiers)
	if l.Each {
		k = slices.Index(l.tiers, proto.NoTier)
	}
	if k < 0 || k == len(l.Keys) {
		return proto.NoMiss
	} else if o.frozen {
		return proto.ServerDown
	}
	miss := l.fate(&l.Keys[k])
	backendDown := func(t *openTier) bool { return t.dir == nil && t.state == down }
	switch {
	case miss == proto.NeverStored && l.inOtherIdentity(&l.Keys[k]):
		return proto.OtherIdentity
	case (miss == proto.NeverStored || miss == proto.WasEvicted) && !l.Local && slices.ContainsFunc(o.tiers.all, backendDown):
		return proto.TierDown
	}
	return miss
}

// fate returns what this host knows of a key on the lookup's shelves.
func (l *lookup) fate(key *proto.Key) proto.Miss {
	o, miss := l.owner, proto.NeverStored
	for i := range l.shelves {
		s := &l.shelves[i].shelf
		hash := o.index.hash(s, key)
		switch e := o.index.findHashed(s, key, hash); {
		case o.erasures.bar(&s.Shelf):
			return proto.WasForgotten
		case o.expiries.by(e, l.horizon):
			return proto.WasExpired
		case (e == nil || !e.is(whole)) && o.departures.recall(hash) != proto.NoMiss:
			return o.departures.recall(hash)
		case e != nil && (e.residents != nil || e.onDisk != 0):
			miss = proto.Incomplete
		}
	}
	return miss
}

// inOtherIdentity reports whether the lookup's tenant has a key under another identity with the same label.
func (l *lookup) inOtherIdentity(key *proto.Key) bool {
	o, own, compared, searched := l.owner, l.Shelves[0].Namespace.Stem(), 0, 0
	if known := o.identities.byStem; l.Label == "" || len(known) == 1 && known[own] != nil {
		return false
	}
	for stem, id := range o.identities.byStem {
		if compared++; compared > maxCompared || searched == maxSearched {
			break
		} else if stem == own || len(id.shelves) == 0 || id.name() != l.Label {
			continue
		}
		other := id.shelves[0]
		other.Tenant, searched = l.Shelves[0].Tenant, searched+1
		if e := o.index.find(new(o.index.shelf(other)), key); e != nil && e.is(whole) {
			return true
		}
	}
	return false
}
