package owner

import "github.com/telpher-io/telpher/internal/cache/proto"

// A forecast has, by the hash of a shelf, the share of their plain size that most of its recent parts
// have stayed within, or 0. It only guides the choice of holes, so shelves may well share a figure.
type forecast [64]float64

func (f *forecast) of(l *lease) *float64 { return &f[l.shelf.hash%uint64(len(f))] }

// learn follows a larger part at once, and smaller ones slowly.
func (f *forecast) learn(l *lease, form proto.Form) {
	share, latest := f.of(l), float64(form.Bytes)/float64(l.Bytes)
	*share = max(latest, *share+(latest-*share)/256)
}

// bytes returns how much of its room a lease's part is likely to fill, or 0 if all.
func (f *forecast) bytes(l *lease) int64 {
	if l.bytes < l.Bytes {
		return 0 // Its file's length is known.
	}
	return int64(*f.of(l) * float64(l.Bytes))
}
