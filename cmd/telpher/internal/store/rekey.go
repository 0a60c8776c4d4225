package store

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A Rekeying is what Rekey did. It counts files.
type Rekeying struct {
	KeyID   string `json:"key_id"`
	Changed int    `json:"changed"`
	// Files are those under KeyID now, and Others those under each other key, where "none" is no encryption.
	Files   int            `json:"files"`
	Others  map[string]int `json:"others"`
	Removed int            `json:"removed"`
}

// Rekey puts every file that the keys open under the first of them, which has to be one that encrypts. With remove it removes those that
// are then under another, or under none. It leaves damaged files to Verify.
func (s *Store) Rekey(ctx context.Context, keys *seal.Keys, remove bool) (*Rekeying, error) {
	r, folder := &Rekeying{KeyID: keys.Current().String(), Others: map[string]int{}}, s.folder.WithKeys(keys)
	if err := s.readHeaders(ctx, s.entries); err != nil {
		return nil, err
	}
	// A cache marks its first key when it starts, and would drop the files of a key that it lacks.
	if marks, err := folder.KeyMarks(); err != nil {
		return nil, err
	} else if s.InUse() && !slices.Contains(marks, keys.Current()) {
		return nil, fmt.Errorf("a cache is using the directory, and not with key %v: restart it with this key file first", keys.Current())
	}
	var mu sync.Mutex
	mark := sync.OnceValue(folder.MarkKey)
	return r, s.each(ctx, "changing keys", s.entries, func(e *entry, _ *[]byte) error {
		for _, file := range e.files {
			was, err := folder.Rekey(file.Part, mark)
			changed := err == nil && was != keys.Current()
			if changed {
				_ = os.Chtimes(folder.Path(file.Part), time.Time{}, time.Unix(0, file.Modified)) // It only keeps the order of eviction.
			}
			var lacking *seal.KeyError
			other, gone := errors.As(err, &lacking), false
			if other && remove {
				gone, err = removeIfOurs(folder.Path(file.Part))
			}
			mu.Lock()
			switch {
			case gone:
				r.Removed++
			case other:
				r.Others[lacking.Needed.String()]++
			case err == nil:
				if r.Files++; changed {
					r.Changed++
				}
			}
			mu.Unlock()
			if err != nil && !isDamage(err) && !vfs.IsGone(err) {
				return err
			}
		}
		return nil
	})
}
