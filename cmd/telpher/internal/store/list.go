package store

import (
	"context"
	"math"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// A Tally counts chunks. A chunk counts once for each of its groups.
type Tally struct {
	// Chunks have a file for every rank, and Partial ones for only some.
	Chunks  int `json:"chunks"`
	Partial int `json:"partial_chunks"`
	Files   int `json:"files"`
	// Bytes is disk space.
	Bytes int64 `json:"bytes"`
}

func tally(entries []entry) (t Tally) {
	for i := range entries {
		if entries[i].whole() {
			t.Chunks++
		} else {
			t.Partial++
		}
		t.Files += len(entries[i].files)
		t.Bytes += entries[i].diskBytes()
	}
	return t
}

// A Summary describes a whole directory. Its Bytes include folders and unfinished files.
type Summary struct {
	Tally
	Identities int `json:"identities"`
	Temporary  int `json:"temporary_files"`
	// Owners have an account in a shared directory. One that has stopped keeps it for some minutes.
	Owners int `json:"owners"`
	// ForeignBytes is the disk space of what is not Telpher's.
	ForeignBytes int64 `json:"foreign_bytes"`
}

// Stat sums the directory up, from names and sizes alone.
func (s *Store) Stat() Summary {
	sum := Summary{Tally: tally(s.entries), Identities: len(s.byStem()), Temporary: s.temporary, Owners: s.accounts, ForeignBytes: s.foreignBytes}
	sum.Bytes += s.overheadBytes
	return sum
}

// Sizes are of parts' data, without headers, and with each part padded to whole pages.
type Sizes struct {
	StoredBytes int64 `json:"stored_bytes"`
	PlainBytes  int64 `json:"plain_bytes"`
	// Ratio is the second over the first, or 0 if no header can be read.
	Ratio float64 `json:"ratio"`
}

// add counts a file, given its own header or that of another rank of its chunk.
func (s *Sizes) add(fileBytes int64, like *format.Header) {
	s.StoredBytes += max(fileBytes-like.DataOffset(), 0)
	s.PlainBytes += proto.RoundUp(like.PlainBytes)
	if s.StoredBytes > 0 {
		s.Ratio = math.Round(1000*float64(s.PlainBytes)/float64(s.StoredBytes)) / 1000
	}
}

// Measure is Identities with their Sizes. It reads a header of every chunk, since any may be a short one.
func (s *Store) Measure(ctx context.Context) ([]Identity, error) {
	identities, sizes := s.Identities(), map[proto.Stem]*Sizes{}
	for i := range identities {
		sizes[identities[i].stem] = &identities[i].Sizes
	}
	var mu sync.Mutex
	return identities, s.each(ctx, "reading headers", s.entries, func(e *entry, _ *[]byte) error {
		for _, file := range e.files {
			// Verify names one that cannot be read.
			if header, err := s.folder.Header(file.Part); err == nil {
				mu.Lock()
				defer mu.Unlock()
				for _, file := range e.files {
					sizes[e.stem()].add(file.Bytes, header)
				}
				break
			}
		}
		return nil
	})
}

// A Chunk is one group of a chunk.
type Chunk struct {
	Key string `json:"key"`
	// Namespace tells the shares of an identity apart.
	Namespace string `json:"namespace"`
	// Parent is empty for a first chunk, and if no header can be read.
	Parent string `json:"parent"`
	Group  int    `json:"group"`
	// Files is how many of the Ranks have one.
	Files int   `json:"files"`
	Ranks int   `json:"ranks"`
	Bytes int64 `json:"bytes"`
	Sizes
	Written time.Time `json:"written"`
	// Parts has those of its files whose headers can be read.
	Parts []Part `json:"parts"`
}

// A Part is what a file's header says.
type Part struct {
	Rank   int `json:"rank"`
	Format int `json:"format"`
	// Codec is 0 for plain bytes.
	Codec int `json:"codec"`
	// These are left out if the header has none.
	Tokens uint32     `json:"tokens,omitempty"`
	Tenant string     `json:"tenant,omitempty"`
	Expiry *time.Time `json:"expiry,omitempty"`
	KeyID  string     `json:"key_id,omitempty"`
}

func partOf(h *format.Header) Part {
	p := Part{Rank: int(h.Part.Rank), Format: format.Version, Codec: int(h.Form.Codec), Tokens: h.Form.Tokens}
	if h.Encrypted {
		p.KeyID = h.Envelope.KeyID.String()
	}
	if h.Format1 {
		p.Format = 1
	}
	if tenant := h.Part.Shelf.Tenant; tenant != (proto.Tenant{}) {
		p.Tenant = tenant.String()
	}
	if h.Form.Expiry != 0 {
		// JSON has only the years from 0 to 9999.
		const latest = 253402300799
		p.Expiry = new(time.Unix(min(max(h.Form.Expiry, 0), latest), 0).UTC())
	}
	return p
}

// Chunks lists an identity's chunks, the oldest first.
func (s *Store) Chunks(ctx context.Context, id Identity) ([]Chunk, error) {
	chunks, places := make([]Chunk, len(id.entries)), map[*entry]*Chunk{}
	for i := range id.entries {
		e := &id.entries[i]
		chunks[i] = Chunk{
			Key: e.key().String(), Namespace: e.shelf().Namespace.String(), Group: int(e.shelf().Group), Files: len(e.files), Ranks: int(e.shelf().Ranks),
			Bytes: e.diskBytes(), Written: time.Unix(0, e.written()), Parts: []Part{},
		}
		places[e] = &chunks[i]
	}
	err := s.visitHeaders(ctx, id.entries, func(e *entry, header *format.Header) {
		c := places[e]
		c.add(header.FileBytes(), header)
		c.Parts = append(c.Parts, partOf(header))
	})
	if err != nil {
		return nil, err
	}
	for i, e := range id.entries {
		if e.parent != (proto.Key{}) {
			chunks[i].Parent = e.parent.String()
		}
	}
	slices.SortFunc(chunks, func(a, b Chunk) int { return a.Written.Compare(b.Written) })
	return chunks, nil
}
