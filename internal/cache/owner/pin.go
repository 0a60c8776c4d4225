package owner

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"unique"

	"github.com/telpher-io/telpher/internal/cache/fair"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/units"
)

// pinsDivisor sets the share of their place that pins may take. A tenant's take half of its quota at most.
const pinsDivisor = 4

// pins keep chunks in this host's last place: the directories, or without any the arena.
// They go by name, so one may come before its chunk, and outlasts a directory that is down.
type pins struct {
	alarm
	place  int
	byName map[pinName]*pin
	order  fair.Queue[*pin]
	// bytes is the size of the pinned chunks that are here.
	bytes    int64
	byTenant map[proto.Tenant]fair.Amount
	// unfiled is what they keep in the arena until a directory has it.
	unfiled         int64
	unfiledByTenant map[proto.Tenant]int64
	// version changes with the list, other than by the passing of time.
	version uint64
}

type pinName struct {
	shelf unique.Handle[proto.Shelf]
	key   proto.Key
}

type pin struct {
	pinName
	until, bytes int64
	unfiled      int64
	place        fair.Place[*pin]
}

func newPins(o *Owner) pins {
	s := pins{alarm: newAlarm(o, func(now int64) { o.pins.expire(now) }), byName: map[pinName]*pin{}, byTenant: map[proto.Tenant]fair.Amount{}}
	if len(o.config.Dirs) > 0 {
		s.place, s.unfiledByTenant = onDisk, map[proto.Tenant]int64{}
	}
	return s
}

func (s *pins) has(e *entry) bool {
	return len(s.byName) > 0 && s.byName[pinName{e.shelf, e.key}] != nil
}

func (s *pins) find(name pinName) *entry {
	return s.owner.index.find(new(s.owner.index.shelf(name.shelf.Value())), &name.key)
}

// sizeOf returns what an entry, which may be nil, takes in the pins' place, or will once it is written.
func (s *pins) sizeOf(e *entry) (bytes int64) {
	if e == nil {
		return 0
	}
	for r := e.residents; r != nil; r = r.next {
		if r.fill == nil && s.place == inRAM {
			bytes += r.size()
		} else if r.fill == nil && !e.hasFile(r.rank) {
			bytes += format.DiskBytes(r.fileBytes())
		}
	}
	return bytes + e.diskBytes()
}

// admit refuses further pins of one tenant that would break a limit, beside those of others that are about to be made.
func (s *pins) admit(tag proto.Tenant, more, others fair.Amount) error {
	quota, _ := s.owner.tenants.quota(tag)
	own, config := s.byTenant[tag], &s.owner.config
	all, limit := config.RAMBytes/pinsDivisor, quota.RAMBytes/2
	if s.place == onDisk {
		all, limit = config.CapacityBytes/pinsDivisor, quota.DiskBytes/2
	}
	switch {
	case more.Parts > 0 && (len(s.byName)+others.Parts+more.Parts > proto.MaxPins || tag != proto.Tenant{} && own.Parts+more.Parts > proto.MaxPins/4):
		return fmt.Errorf("%w: %d chunks can be pinned, and a quarter of that for one tenant", proto.ErrLimit, proto.MaxPins)
	case more.Bytes > 0 && limit > 0 && own.Bytes+more.Bytes > limit:
		return fmt.Errorf("%w: the tenant's pins would take %s, and half its quota is %s", proto.ErrLimit, units.Size(own.Bytes+more.Bytes), units.Size(limit))
	case more.Bytes > 0 && s.bytes+others.Bytes+more.Bytes > all:
		return fmt.Errorf("%w: pins would take %s, and a quarter of the %s is %s", proto.ErrLimit,
			units.Size(s.bytes+others.Bytes+more.Bytes), [rankings]string{"RAM", "directories' capacity"}[s.place], units.Size(all))
	}
	return nil
}

func (s *pins) count(p *pin, parts int, bytes int64) {
	tag := p.shelf.Value().Tenant
	own := s.byTenant[tag]
	own.Parts, own.Bytes, p.bytes, s.bytes = own.Parts+parts, own.Bytes+bytes, p.bytes+bytes, s.bytes+bytes
	if s.byTenant[tag] = own; own.Parts == 0 {
		delete(s.byTenant, tag)
	}
}

// review follows a change to a pinned entry. A chunk that arrives and does not fit loses its pin.
func (s *pins) review(e *entry) {
	p := s.byName[pinName{e.shelf, e.key}]
	growth := s.sizeOf(e) - p.bytes
	if growth > 0 && s.admit(e.shelf.Value().Tenant, fair.Amount{Bytes: growth}, fair.Amount{}) != nil {
		e.flags &^= pinned
		s.unlist(p)
		s.version++
		return
	} else if growth != 0 {
		s.count(p, 0, growth)
	}
	if s.countUnfiled(p, 0); s.place == onDisk && e.lacksFile() {
		all, own := s.ramBytes(e.shelf.Value().Tenant)
		if bytes, quota := e.ramBytes(), s.owner.tenants.of(e).RAMBytes; all+bytes <= s.owner.config.RAMBytes/pinsDivisor && (quota == 0 || own+bytes <= quota/2) {
			s.countUnfiled(p, bytes)
		}
	}
}

// add pins a chunk until a time, or leaves it pinned for longer.
func (s *pins) add(name pinName, until int64) {
	p := s.byName[name]
	if p == nil {
		p = &pin{pinName: name}
		s.byName[name] = p
		s.order.Push(p, &p.place)
		s.count(p, 1, 0)
	}
	if until > p.until {
		p.until, s.version = until, s.version+1
		s.noLaterThan(until)
	}
	if e := s.find(name); e != nil {
		e.flags |= pinned
		s.file(e)
	}
}

// restore takes in those of a directory or of a predecessor, as far as they fit.
func (s *pins) restore(list []format.Pin) {
	now := s.owner.scheduler.Now().Unix()
	for _, p := range list {
		if p.Until > now && p.Shelf.Valid() && s.admit(p.Shelf.Tenant, fair.Amount{Parts: 1}, fair.Amount{}) == nil {
			s.add(pinName{unique.Make(p.Shelf), p.Key}, p.Until)
		}
	}
}

func (s *pins) list() []format.Pin {
	list := make([]format.Pin, 0, len(s.byName))
	for p := range s.order.All {
		list = append(list, format.Pin{Shelf: p.shelf.Value(), Key: p.key, Until: p.until})
	}
	return list
}

func (s *pins) unlist(p *pin) {
	s.count(p, -1, -p.bytes)
	s.countUnfiled(p, 0)
	p.place.Leave()
	delete(s.byName, p.pinName)
}

func (s *pins) drop(p *pin) {
	s.unlist(p)
	if e := s.find(p.pinName); e != nil {
		e.flags &^= pinned
		s.owner.settle(e)
	}
}

// remove ends the pins that match, and counts them.
func (s *pins) remove(matches func(pinName) bool) (removed proto.Tally) {
	for p := range s.order.All {
		if matches(p.pinName) {
			removed.Chunks, removed.Bytes, s.version = removed.Chunks+1, removed.Bytes+p.bytes, s.version+1
			s.drop(p)
		}
	}
	return removed
}

func (s *pins) expire(now int64) {
	next := int64(never)
	for p := range s.order.All {
		if p.until <= now {
			s.drop(p)
		} else {
			next = min(next, p.until)
		}
	}
	s.reset(next)
}

// Pin implements proto.Session.
func (c *Client) Pin(ctx context.Context, p proto.Pinning) (tally proto.Tally, err error) {
	o := c.owner
	if err := p.Check(); err != nil {
		return tally, err
	}
	o.mu.Lock()
	defer o.unlock()
	if err := c.usable(); err != nil {
		return tally, err
	}
	if p.Selection = o.resolveKnown(p.Selection); p.For == 0 {
		tally = o.pins.remove(targeted(&p.Target))
		return tally, o.disk.awaitPins(ctx)
	}
	names := c.namesOf(&p.Target)
	if tally, err = o.pins.addAll(names, o.unixAfter(p.For)); err != nil {
		return tally, err
	}
	return tally, cmp.Or(o.pins.awaitKept(ctx, names), o.disk.awaitPins(ctx))
}

// targeted returns the test for a target's pins.
func targeted(t *proto.Target) func(pinName) bool {
	keys, shelves := keySet(t.Query.Keys), append(slices.Concat(t.Query.Others...), t.Query.Shelves...)
	return func(p pinName) bool {
		if t.Prefix() {
			return keys[p.key] && slices.Contains(shelves, p.shelf.Value())
		}
		return t.Selection.Covers(p.shelf.Value()) && (len(keys) == 0 || keys[p.key])
	}
}

func keySet(keys []proto.Key) map[proto.Key]bool {
	set := make(map[proto.Key]bool, len(keys))
	for _, key := range keys {
		set[key] = true
	}
	return set
}

// namesOf returns what is here of a selection, up to one more than can be pinned. For a prefix it returns each key's shelves that have it, or else the first alternative's.
func (c *Client) namesOf(t *proto.Target) (names []pinName) {
	o := c.owner
	if !t.Prefix() {
		covers := targeted(t)
		for e := range o.index.all {
			if name := (pinName{e.shelf, e.key}); e.is(whole) && covers(name) && len(names) <= proto.MaxPins {
				names = append(names, name)
			}
		}
		return names
	}
	q := t.Query
	q.Local = true
	l := c.newLookup(q, o.scheduler.Now())
	l.match(true)
	for k, key := range q.Keys {
		for s, shelf := range l.shelves {
			if l.hit(s, k) || l.tiers[k] == proto.NoTier && shelf.alternative == 0 {
				names = append(names, pinName{shelf.handle, key})
			}
		}
	}
	return names
}

// addAll pins all or none.
func (s *pins) addAll(names []pinName, until int64) (tally proto.Tally, err error) {
	more, seen := map[proto.Tenant]fair.Amount{}, make(map[pinName]bool, len(names))
	var total fair.Amount
	for _, name := range names {
		if seen[name] {
			continue
		}
		seen[name] = true
		e, tag := s.find(name), name.shelf.Value().Tenant
		bytes := s.sizeOf(e)
		if s.byName[name] == nil {
			own := more[tag].Plus(bytes)
			more[tag], total = own, total.Plus(bytes)
			err = cmp.Or(err, s.admit(tag, own, fair.Amount{Parts: total.Parts - own.Parts, Bytes: total.Bytes - own.Bytes}))
		}
		if err != nil {
			return proto.Tally{}, err
		} else if tally.Bytes += bytes; e != nil && e.is(whole) {
			tally.Chunks++
		} else {
			tally.Absent++
		}
	}
	for _, name := range names {
		s.add(name, until)
	}
	return tally, nil
}
