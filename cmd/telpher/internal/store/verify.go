package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sync/semaphore"
	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// maxVerifyingBytes bounds the threads' own buffers together, and again the files that are too long for those.
const maxVerifyingBytes = 512 << 20

// A Verdict is what reading every file has shown.
type Verdict struct {
	// Chunks counts the whole chunks that were read, and Corrupt the chunks with a damaged file.
	Chunks  int `json:"chunks"`
	Corrupt int `json:"corrupt"`
	// CorruptRecords are among the Damaged too.
	CorruptRecords int      `json:"corrupt_records"`
	Damaged        []Damage `json:"damaged"`
	// Unopened counts, for each key that was not given, the files of which only the checksums are known to be right.
	Unopened map[string]int `json:"unopened"`
}

// A Damage is one file that a cache would refuse.
type Damage struct {
	Path    string `json:"path"`
	Reason  string `json:"reason"`
	Removed bool   `json:"removed"`

	cause error
}

func isDamage(err error) bool { return errors.Is(err, proto.ErrCorrupt) || errors.Is(err, unix.EIO) }

func damageOf(path string, err error) Damage {
	return Damage{Path: path, Reason: strings.TrimPrefix(cmp.Or(errors.Unwrap(err), err).Error(), proto.ErrCorrupt.Error()+": "), cause: err}
}

// Verify checks every file against its checksums, and decodes those that are coded.
func (s *Store) Verify(ctx context.Context) (Verdict, error) {
	verdict := Verdict{Damaged: []Damage{}, Unopened: map[string]int{}}
	var mu sync.Mutex
	room := semaphore.NewWeighted(maxVerifyingBytes)
	err := s.each(ctx, "verifying", s.entries, func(e *entry, buffer *[]byte) error {
		var damaged []Damage
		whole := e.whole()
		for _, file := range e.files {
			var lacking *seal.KeyError
			switch err := s.verifyFile(ctx, room, file, buffer); {
			case errors.As(err, &lacking):
				mu.Lock()
				verdict.Unopened[lacking.Needed.String()]++
				mu.Unlock()
			case vfs.IsGone(err):
				whole = false
			case isDamage(err):
				damaged = append(damaged, damageOf(s.folder.Path(file.Part), err))
			case err != nil:
				return err
			}
		}
		mu.Lock()
		defer mu.Unlock()
		if whole {
			verdict.Chunks++
		}
		verdict.Corrupt += min(len(damaged), 1)
		verdict.Damaged = append(verdict.Damaged, damaged...)
		return nil
	})
	if err == nil {
		err = s.verifyRecords(&verdict)
	}
	slices.SortFunc(verdict.Damaged, func(a, b Damage) int { return cmp.Compare(a.Path, b.Path) })
	return verdict, err
}

func (s *Store) verifyRecords(verdict *Verdict) error {
	for _, records := range s.records {
		for _, r := range records {
			if _, err := s.folder.Record(r.Name); isDamage(err) {
				verdict.Damaged = append(verdict.Damaged, damageOf(s.folder.RecordPath(r.Name), err))
				verdict.CorruptRecords++
			} else if err != nil && !vfs.IsGone(err) {
				return err
			}
		}
	}
	return nil
}

// verifyFile waits until the file fits in maxVerifyingBytes, or is the only one: a coded part has to be in memory whole.
func (s *Store) verifyFile(ctx context.Context, room *semaphore.Weighted, file tier.Stored, buffer *[]byte) error {
	if file.Bytes > maxVerifyingBytes/threads {
		weight := min(file.Bytes, maxVerifyingBytes)
		if err := room.Acquire(ctx, weight); err != nil {
			return err
		}
		defer room.Release(weight)
		buffer = new([]byte)
	}
	return s.folder.Verify(file.Part, buffer, slabs.Verify)
}

// RemoveDamaged removes those of the damaged files that are Telpher's, unless any is of a newer format.
func (v *Verdict) RemoveDamaged() error {
	for _, damage := range v.Damaged {
		if errors.Is(damage.cause, format.ErrNewer) {
			return damage.cause
		}
	}
	for i := range v.Damaged {
		var err error
		if v.Damaged[i].Removed, err = removeIfOurs(v.Damaged[i].Path); err != nil {
			return err
		}
	}
	return nil
}
