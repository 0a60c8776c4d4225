package store

import (
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"math"
	"slices"
	"strings"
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
	sum := Summary{Tally: tally(s.entries), Identities: len(s.byNamespace()), Temporary: s.temporary, Owners: s.accounts, ForeignBytes: s.foreignBytes}
	sum.Bytes += s.overheadBytes
	return sum
}

func (s *Store) byNamespace() (runs [][]entry) {
	start := 0
	for i := range s.entries {
		if i+1 == len(s.entries) || s.entries[i+1].shelf().Namespace != s.entries[i].shelf().Namespace {
			runs, start = append(runs, s.entries[start:i+1]), i+1
		}
	}
	return runs
}

// Sizes are of parts' data, without headers, and with each part padded to whole pages.
type Sizes struct {
	StoredBytes int64 `json:"stored_bytes"`
	PlainBytes  int64 `json:"plain_bytes"`
	// Ratio is the second over the first, or 0 if no header can be read.
	Ratio float64 `json:"ratio"`
}

// add counts a file, given its own header or that of another part of its shelf.
func (s *Sizes) add(fileBytes int64, like *format.Header) {
	s.StoredBytes += max(fileBytes-like.DataOffset(), 0)
	s.PlainBytes += proto.RoundUp(like.PlainBytes)
	if s.StoredBytes > 0 {
		s.Ratio = math.Round(1000*float64(s.PlainBytes)/float64(s.StoredBytes)) / 1000
	}
}

// An Identity is the chunks of one namespace.
type Identity struct {
	Digest string `json:"identity"`
	// Model is empty if no header can be read. It is whatever its writer chose, control characters included.
	Model string `json:"model"`
	Tally
	Sizes
	Written time.Time `json:"last_written"`

	namespace proto.Namespace
	entries   []entry
}

// Identities returns the directory's identities, by digest. It reads one header of each group, whose parts all have the same plain size.
func (s *Store) Identities() []Identity {
	identities := []Identity{}
	for _, entries := range s.byNamespace() {
		namespace := entries[0].shelf().Namespace
		id := Identity{Digest: namespace.String(), Tally: tally(entries), namespace: namespace, entries: entries}
		var written int64
		headers := map[proto.Shelf]*format.Header{}
		for _, e := range entries {
			written = max(written, e.written())
			if id.Model != "" && headers[e.shelf()] != nil {
				continue
			}
			if header, err := s.folder.Header(e.files[0].Part); err == nil {
				id.Model, headers[e.shelf()] = cmp.Or(id.Model, header.Label), header
			}
		}
		for _, e := range entries {
			for _, file := range e.files {
				if header := headers[e.shelf()]; header != nil {
					id.add(file.Bytes, header)
				}
			}
		}
		id.Written = time.Unix(0, written)
		identities = append(identities, id)
	}
	return identities
}

// Find returns the one identity that has this model, or whose digest starts like this.
func (s *Store) Find(name string) (Identity, error) {
	matches, err := s.FindAll(name, new(Owners))
	if err == nil {
		err = OnlyOne(name, matches)
	}
	if err != nil {
		return Identity{}, err
	}
	return matches[0], nil
}

// FindAll returns every identity that fits, in the directory or only in an owner's RAM. It is an error if none does.
func (s *Store) FindAll(name string, owners *Owners) (matches []Identity, err error) {
	identities := s.Identities()
	for _, held := range owners.identities {
		if held.RAMBytes+held.DiskBytes == 0 {
			continue
		}
		if i := slices.IndexFunc(identities, func(id Identity) bool { return id.namespace == held.Digest }); i >= 0 {
			identities[i].Model = cmp.Or(identities[i].Model, held.Label)
		} else {
			identities = append(identities, Identity{Digest: held.Digest.String(), Model: held.Label, namespace: held.Digest})
		}
	}
	for _, id := range identities {
		if id.Digest == name {
			return []Identity{id}, nil
		}
		if name != "" && (id.Model == name || strings.HasPrefix(id.Digest, strings.ToLower(name))) {
			matches = append(matches, id)
		}
	}
	if len(matches) == 0 {
		return nil, proto.Invalidf("%q has no identity or model %q; `telpher store ls` lists those it has", s.folder.Dir(), name)
	}
	return matches, nil
}

// OnlyOne refuses a name that fits several identities.
func OnlyOne(name string, matches []Identity) error {
	if len(matches) == 1 {
		return nil
	}
	var names []string
	for _, id := range matches {
		names = append(names, fmt.Sprintf("%s (%q)", id.Digest, id.Model))
	}
	return proto.Invalidf("%q could be any of %s; give one digest", name, strings.Join(names, ", "))
}

// A Chunk is one group of a chunk.
type Chunk struct {
	Key string `json:"key"`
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
}

func partOf(h *format.Header) Part {
	p := Part{Rank: int(h.Part.Rank), Format: format.Version, Codec: int(h.Form.Codec), Tokens: h.Form.Tokens}
	if h.Format1 {
		p.Format = 1
	}
	if h.Tenant != [16]byte{} {
		p.Tenant = hex.EncodeToString(h.Tenant[:])
	}
	if h.Expiry != 0 {
		// JSON has only the years from 0 to 9999.
		const latest = 253402300799
		p.Expiry = new(time.Unix(min(max(h.Expiry, 0), latest), 0).UTC())
	}
	return p
}

// Chunks lists an identity's chunks, the oldest first.
func (s *Store) Chunks(ctx context.Context, id Identity) ([]Chunk, error) {
	chunks, places := make([]Chunk, len(id.entries)), map[*entry]*Chunk{}
	for i := range id.entries {
		e := &id.entries[i]
		chunks[i] = Chunk{
			Key: e.key().String(), Group: int(e.shelf().Group), Files: len(e.files), Ranks: int(e.shelf().Ranks),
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
