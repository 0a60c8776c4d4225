package owner

import (
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// accountSums are an account's figures as its entries have them.
type accountSums struct {
	holdings
	entries, writes         int
	known, aside            [rankings]int
	keptBytes, writingBytes int64
}

// ofTenant adds an entry to its account's sums, and checks its pin, its favour and its expiry.
func (a *Auditor) ofTenant(e *entry, own holdings) {
	account := a.tenants.of(e)
	if a.expect(account != nil, "an entry has no account"); account == nil {
		return
	} else if a.accounts[account] == nil {
		a.accounts[account] = new(accountSums)
	}
	s := a.accounts[account]
	s.holdings, s.entries = s.plus(own), s.entries+1
	for r := e.residents; r != nil; r = r.next {
		s.keptBytes += int64(count(r.is(kept) && a.tenants.limited[inRAM])) * r.size()
		for w := r.writes; w != nil; w = w.next {
			s.writes += count(w.protected || w.place.Queued())
			if w.protected && w.tier != nil && w.tier.dir != nil {
				s.writingBytes += w.diskBytes()
			}
		}
	}
	for place, k := range account.orders {
		if k != nil {
			ref, isAside, known := k.policy.Inspect(*k.handle(e))
			a.expect(known == k.knows(e) && known == (e.handles[place] != 0) && (!known || ref == e.ref) && isAside == e.is(aside<<k.number), "an entry has a stale handle in its tenant's order")
			a.expect(!isAside || k.keeps(e) || k.spares(e), "an entry that may go is aside in its tenant's order")
			s.known[place], s.aside[place] = s.known[place]+count(known), s.aside[place]+count(isAside)
		}
	}
	a.expect(e.is(pinned) == a.pins.has(e) && e.is(favoured) == (a.favours.byEntry[e] != nil), "an entry is wrong about its pin or its favour")
	if a.sums.favours += count(e.is(favoured)); e.is(pinned) {
		a.sums.pinnedBytes += a.pins.sizeOf(e)
		a.sums.unfiledBytes += a.pins.byName[pinName{e.shelf, e.key}].unfiled
	}
	if expiry := int64(a.expiries.unix.get(e.ref)); expiry != 0 {
		a.expect(a.expiries.due <= expiry && a.expiries.earliest[e.ref/slabEntries] <= expiry, "an entry would outlive its expiry")
	}
}

func (a *Auditor) tenantBooks() {
	for tag, account := range a.tenants.byTag {
		s := a.accounts[account]
		if a.expect(s != nil || account.lasting(), "an account stays for nothing"); s == nil {
			s = new(accountSums)
		}
		a.expect(account.holdings == s.holdings && account.tag == tag, "a tenant miscounts what it has")
		balance(a, "a tenant's entries", account.entries, s.entries)
		balance(a, "a tenant's writes", account.writes, s.writes)
		balance(a, "a tenant's kept bytes", account.keptBytes, s.keptBytes)
		balance(a, "a tenant's bytes being written", account.writingBytes, s.writingBytes)
		for place, k := range account.orders {
			if k != nil {
				balance(a, "a tenant's handles", k.policy.Len(), s.known[place])
				balance(a, "a tenant's entries aside", k.asideCount, s.aside[place])
			}
		}
		a.expect(!account.overRAM(0), "a tenant is over its quota of RAM")
		a.expect(account.DiskBytes == 0 || account.diskBytes <= account.DiskBytes || account.place.Queued(), "a tenant is over its quota of disk")
	}
	balance(a, "pinned bytes", a.pins.bytes, a.sums.pinnedBytes)
	balance(a, "pinned bytes without a file", a.pins.unfiled, a.sums.unfiledBytes)
	balance(a, "favours", len(a.favours.byEntry), a.sums.favours)
	a.expect(len(a.pins.byName) == a.pins.order.Len() && len(a.pins.byName) <= proto.MaxPins, "the pins are miscounted")
}
