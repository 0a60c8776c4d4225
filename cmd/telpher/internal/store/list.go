package store

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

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

// An Identity is the chunks of one namespace.
type Identity struct {
	Digest string `json:"identity"`
	// Model is empty if no header can be read. It is whatever its writer chose, control characters included.
	Model string `json:"model"`
	Tally
	Written time.Time `json:"last_written"`

	namespace proto.Namespace
	entries   []entry
}

// Identities returns the directory's identities, by digest.
func (s *Store) Identities() []Identity {
	identities := []Identity{}
	for _, entries := range s.byNamespace() {
		namespace := entries[0].shelf().Namespace
		id := Identity{Digest: namespace.String(), Tally: tally(entries), namespace: namespace, entries: entries}
		var written int64
		for i := range entries {
			written = max(written, entries[i].written())
			if id.Model != "" {
				continue
			}
			if header, err := s.folder.Header(entries[i].files[0].Part); err == nil {
				id.Model = header.Label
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
		if i := slices.IndexFunc(identities, func(id Identity) bool { return id.namespace == held.Namespace }); i >= 0 {
			identities[i].Model = cmp.Or(identities[i].Model, held.Label)
		} else {
			identities = append(identities, Identity{Digest: held.Namespace.String(), Model: held.Label, namespace: held.Namespace})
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
	Files   int       `json:"files"`
	Ranks   int       `json:"ranks"`
	Bytes   int64     `json:"bytes"`
	Written time.Time `json:"written"`
}

// Chunks lists an identity's chunks, the oldest first.
func (s *Store) Chunks(ctx context.Context, id Identity) ([]Chunk, error) {
	if err := s.readHeaders(ctx, id.entries); err != nil {
		return nil, err
	}
	chunks := make([]Chunk, len(id.entries))
	for i, e := range id.entries {
		chunks[i] = Chunk{
			Key: e.key().String(), Group: int(e.shelf().Group), Files: len(e.files), Ranks: int(e.shelf().Ranks),
			Bytes: e.diskBytes(), Written: time.Unix(0, e.written()),
		}
		if e.parent != (proto.Key{}) {
			chunks[i].Parent = e.parent.String()
		}
	}
	slices.SortFunc(chunks, func(a, b Chunk) int { return a.Written.Compare(b.Written) })
	return chunks, nil
}
