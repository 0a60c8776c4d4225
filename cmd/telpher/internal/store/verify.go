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
	"github.com/telpher-io/telpher/internal/cache/slabs"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// maxVerifyingBytes bounds the threads' own buffers together, and again the files that are too long for those.
const maxVerifyingBytes = 512 << 20

// A Verdict is what reading every file has shown.
type Verdict struct {
	// Chunks counts the whole chunks that were read, and Corrupt the chunks with a damaged file.
	Chunks  int      `json:"chunks"`
	Corrupt int      `json:"corrupt"`
	Damaged []Damage `json:"damaged"`
}

// A Damage is one file that a load would refuse.
type Damage struct {
	Path    string `json:"path"`
	Reason  string `json:"reason"`
	Removed bool   `json:"removed"`

	cause error
}

func isDamage(err error) bool { return errors.Is(err, proto.ErrCorrupt) || errors.Is(err, unix.EIO) }

// Verify checks every file against its checksums, and decodes those that are coded.
func (s *Store) Verify(ctx context.Context) (Verdict, error) {
	verdict := Verdict{Damaged: []Damage{}}
	var mu sync.Mutex
	room := semaphore.NewWeighted(maxVerifyingBytes)
	err := s.each(ctx, "verifying", s.entries, func(e *entry, buffer *[]byte) error {
		var damaged []Damage
		whole := e.whole()
		for _, file := range e.files {
			switch err := s.verifyFile(ctx, room, file, buffer); {
			case vfs.IsGone(err):
				whole = false
			case isDamage(err):
				reason := strings.TrimPrefix(cmp.Or(errors.Unwrap(err), err).Error(), proto.ErrCorrupt.Error()+": ")
				damaged = append(damaged, Damage{Path: s.folder.Path(file.Part), Reason: reason, cause: err})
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
	slices.SortFunc(verdict.Damaged, func(a, b Damage) int { return cmp.Compare(a.Path, b.Path) })
	return verdict, err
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
