package fair

// An Amount is some parts, and their size together.
type Amount struct {
	Parts int
	Bytes int64
}

// Plus returns the amount with one more part.
func (a Amount) Plus(bytes int64) Amount { return Amount{a.Parts + 1, a.Bytes + bytes} }

// Minus returns the amount without one of its parts.
func (a Amount) Minus(bytes int64) Amount { return Amount{a.Parts - 1, a.Bytes - bytes} }

// Quarters returns n quarters of the amount.
func (a Amount) Quarters(n int) Amount { return Amount{a.Parts * n / 4, a.Bytes * int64(n) / 4} }

// Within reports whether the amount keeps a limit. One part does, however large.
func (a Amount) Within(limit Amount) bool {
	return a.Parts <= 1 || a.Parts <= limit.Parts && a.Bytes <= limit.Bytes
}

// A Budget limits what several parties take together. One party may take all of it, since that costs nobody
// anything: the others may then overdraw it by a quarter, each with up to a quarter of its own.
type Budget[P comparable] struct {
	Limit Amount
	used  Amount
	by    map[P]Amount
}

// Used returns what all parties have taken.
func (b *Budget[P]) Used() Amount { return b.used }

// UsedBy returns what one has.
func (b *Budget[P]) UsedBy(party P) Amount { return b.by[party] }

// Admits reports whether a party may take a further part.
func (b *Budget[P]) Admits(party P, bytes int64) bool {
	return b.used.Plus(bytes).Within(b.Limit) ||
		b.used.Within(b.Limit.Quarters(5)) && b.by[party].Plus(bytes).Within(b.Limit.Quarters(1))
}

// Take books a part.
func (b *Budget[P]) Take(party P, bytes int64) {
	if b.by == nil {
		b.by = map[P]Amount{}
	}
	b.used, b.by[party] = b.used.Plus(bytes), b.by[party].Plus(bytes)
}

// Give returns a part that Take has booked.
func (b *Budget[P]) Give(party P, bytes int64) {
	b.used = b.used.Minus(bytes)
	if left := b.by[party].Minus(bytes); left.Parts > 0 {
		b.by[party] = left
	} else {
		delete(b.by, party)
	}
}
