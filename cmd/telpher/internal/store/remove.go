package store

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A Removal is what Trim, Remove or Empty did.
type Removal struct {
	RemovedChunks int   `json:"removed_chunks"`
	RemovedBytes  int64 `json:"removed_bytes"`
	// Chunks and Bytes are what is left, as in a Summary.
	Chunks       int   `json:"chunks"`
	Bytes        int64 `json:"bytes"`
	ForeignBytes int64 `json:"foreign_bytes"`
	// Kept has the files that bear a chunk's or a record's name, but do not begin as Telpher's do.
	Kept []string `json:"kept"`
	// RemovedRAMChunks were in a server's RAM, with a file or without.
	RemovedRAMChunks int `json:"removed_ram_chunks"`
	// Remains says where chunks that were to go may still be served from.
	Remains []string `json:"remains"`
}

func (s *Store) newRemoval() *Removal {
	sum := s.Stat()
	return &Removal{Chunks: sum.Chunks, Bytes: sum.Bytes, ForeignBytes: sum.ForeignBytes, Kept: []string{}, Remains: []string{}}
}

// Remove removes the chunks and records of one or more identities, and has their server forget them in all its tiers.
func (s *Store) Remove(ctx context.Context, owners *Owners, identities ...Identity) (*Removal, error) {
	var entries []entry
	var stems []proto.Stem
	for _, id := range identities {
		entries, stems = append(entries, id.entries...), append(stems, id.stem)
	}
	return s.erase(ctx, owners, entries, stems, proto.Erasure{Selection: proto.Selection{Stems: stems}})
}

// Empty removes every chunk, from its server's RAM too.
func (s *Store) Empty(ctx context.Context, owners *Owners) (*Removal, error) {
	return s.erase(ctx, owners, s.entries, s.recordStems(), proto.Erasure{Everything: true, Reach: proto.OneDirectory})
}

// erase goes to the server first, which would otherwise write a file again when its chunk next hits.
func (s *Store) erase(ctx context.Context, owners *Owners, entries []entry, stems []proto.Stem, what proto.Erasure) (*Removal, error) {
	if err := s.readHeaders(ctx, entries); err != nil {
		return nil, err
	}
	r := s.newRemoval()
	owners.forget(ctx, r, what)
	err := s.remove(ctx, entries, r)
	if err == nil {
		err = s.removeRecords(stems, r)
	}
	if owners.token == 0 && len(r.Remains) == 0 && s.folder.HasOwner() {
		r.Remains = append(r.Remains, "a cache has opened the directory meanwhile, and may have loaded them: repeat this")
	}
	return r, err
}

// Trim removes the oldest chunks, each before its parent, until the directory takes at most capacity.
// Where others' files alone take more, no trimming could do that, and capacity caps Telpher's share.
func (s *Store) Trim(ctx context.Context, capacity int64) (*Removal, error) {
	if s.foreignBytes < capacity {
		capacity -= s.foreignBytes
	}
	r := s.newRemoval()
	if r.Bytes <= capacity {
		return r, nil
	}
	if err := s.readHeaders(ctx, s.entries); err != nil {
		return nil, err
	}
	queue := s.oldestFirst()
	// A file that turns out not to be Telpher's frees nothing, and calls for another round.
	for r.Bytes > capacity && len(queue) > 0 {
		n := 0
		for excess := r.Bytes - capacity; excess > 0 && n < len(queue); n++ {
			excess -= queue[n].diskBytes()
		}
		if err := s.remove(ctx, queue[:n], r); err != nil {
			return r, err
		}
		queue = queue[n:]
	}
	left := map[proto.Stem]bool{}
	for i := range queue {
		left[queue[i].stem()] = true
	}
	return r, s.removeRecords(slices.DeleteFunc(s.recordStems(), func(stem proto.Stem) bool { return left[stem] }), r)
}

func (s *Store) removeRecords(stems []proto.Stem, r *Removal) error {
	defer func() { slices.Sort(r.Kept) }()
	for _, stem := range stems {
		for _, record := range s.records[stem] {
			path := s.folder.RecordPath(record.Name)
			if gone, err := removeIfOurs(path); err != nil {
				return err
			} else if gone {
				r.RemovedBytes += format.DiskBytes(record.Bytes)
				r.Bytes -= format.DiskBytes(record.Bytes)
			} else {
				r.Kept = append(r.Kept, path)
			}
		}
	}
	return nil
}

// oldestFirst orders the entries by age, except that a parent waits for its last child.
func (s *Store) oldestFirst() []entry {
	type node struct {
		written     int64
		parent      *node
		entry       *entry
		children    int
		due, queued bool
	}
	nodes := make([]node, len(s.entries))
	byAge := make([]*node, len(nodes))
	for i := range nodes {
		n, e := &nodes[i], &s.entries[i]
		n.entry, n.written, byAge[i] = e, e.written(), n
		parent, found := slices.BinarySearchFunc(s.entries, &proto.Part{Shelf: e.shelf(), Key: e.parent},
			func(e entry, p *proto.Part) int { return drive.CompareChunks(&e.files[0].Part, p) })
		if found {
			n.parent = &nodes[parent]
			n.parent.children++
		}
	}
	slices.SortFunc(byAge, func(a, b *node) int { return cmp.Compare(a.written, b.written) })

	queue := make([]entry, 0, len(nodes))
	for _, n := range byAge {
		for n.due = true; n != nil && n.due && n.children == 0; n = n.parent {
			queue, n.queued = append(queue, *n.entry), true
			if n.parent != nil {
				n.parent.children--
			}
		}
	}
	// Keys are the caller's to choose, so parents can form a ring.
	for _, n := range byAge {
		if !n.queued {
			queue = append(queue, *n.entry)
		}
	}
	return queue
}

func (s *Store) remove(ctx context.Context, entries []entry, r *Removal) error {
	var mu sync.Mutex
	defer func() { slices.Sort(r.Kept) }()
	return s.each(ctx, "removing", entries, func(e *entry, _ *[]byte) error {
		whole := e.whole()
		for _, file := range e.files {
			path := s.folder.Path(file.Part)
			gone, err := removeIfOurs(path)
			if err != nil {
				return err
			}
			mu.Lock()
			if gone {
				r.RemovedBytes += format.DiskBytes(file.Bytes)
				r.Bytes -= format.DiskBytes(file.Bytes)
			} else {
				r.Kept = append(r.Kept, path)
			}
			if gone && whole {
				r.RemovedChunks++
				r.Chunks--
				whole = false
			}
			mu.Unlock()
		}
		return nil
	})
}

// removeIfOurs is the only way in which this package removes a file. It leaves
// a link, and a file that does not begin with this release's magic and version.
func removeIfOurs(path string) (gone bool, err error) {
	ours, err := beginsAsOurs(path)
	if ours {
		err = vfs.OS{}.Remove(path)
	}
	if vfs.IsGone(err) {
		return true, nil
	}
	return ours && err == nil, err
}

func beginsAsOurs(path string) (bool, error) {
	file, err := vfs.OS{}.Open(path, unix.O_RDONLY)
	if errors.Is(err, unix.ELOOP) {
		return false, nil
	} else if err != nil {
		return false, err
	}
	defer file.Close()
	// Zeros stand in for what a short file lacks, so that its magic is still checked.
	start := make([]byte, proto.PageBytes)
	if _, err := file.Read(start, 0); vfs.IsGone(err) {
		return false, err
	} else if err != nil {
		return false, nil // What cannot be read cannot be shown to be Telpher's.
	}
	if _, record := format.ParseRecordName(filepath.Base(path)); record {
		// A later release's record has to go with its chunks too.
		return !errors.Is(format.CheckRecordStart(start), format.ErrForeign), nil
	}
	_, err = format.HeaderBytes(start)
	return !errors.Is(err, format.ErrForeign) && !errors.Is(err, format.ErrNewer), nil
}
