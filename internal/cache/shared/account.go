package shared

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/crc32c"
)

const (
	accountMagic   = "TELPHOW\n"
	accountVersion = 1
	accountBytes   = 60
	// A read can meet a write halfway, and is then made again.
	accountReads = 4
)

var (
	little  = binary.LittleEndian
	errTorn = errors.New("the account fails its checksum")
)

// An account is what an owner tells the others. docs/reference/formats.md has its format.
type account struct {
	// sequence grows with every writing, which shows that the owner lives.
	sequence int64
	closed   bool
	capacity int64
	totals
}

// totals are bytes since the owner joined.
type totals struct {
	// claimed is what it has written, is writing, or may write without a further word.
	claimed int64
	// landed is the part of that whose writes have ended.
	landed  int64
	removed int64
}

func (t totals) plus(other totals) totals {
	return totals{t.claimed + other.claimed, t.landed + other.landed, t.removed + other.removed}
}

func (a *account) numbers() []*int64 {
	return []*int64{&a.sequence, &a.capacity, &a.claimed, &a.landed, &a.removed}
}

func (a *account) encode() []byte {
	b := little.AppendUint32([]byte(accountMagic), accountVersion)
	if b = append(b, 0, 0, 0, 0); a.closed {
		b[12] = 1
	}
	for _, number := range a.numbers() {
		b = little.AppendUint64(b, uint64(*number))
	}
	return little.AppendUint32(b, crc32c.Update(0, b))
}

// hasDamagedVersion reports whether an account would be a sound one of this version but for its version.
// Taken for a newer one, it would stop all owners for good.
func hasDamagedVersion(b []byte) bool {
	mended := slices.Clone(b)
	little.PutUint32(mended[8:], accountVersion)
	return isSound(mended)
}

func isSound(b []byte) bool {
	return len(b) == accountBytes && little.Uint32(b[accountBytes-4:]) == crc32c.Update(0, b[:accountBytes-4])
}

func decodeAccount(b []byte) (a account, err error) {
	if len(b) >= 12 && string(b[:8]) == accountMagic && little.Uint32(b[8:]) > accountVersion && !hasDamagedVersion(b) {
		return a, fmt.Errorf("%w: version %d, where this release reads up to %d", format.ErrNewer, little.Uint32(b[8:]), accountVersion)
	}
	if !isSound(b) {
		return a, errTorn
	}
	a.closed = b[12]&1 != 0
	for i, number := range a.numbers() {
		*number = int64(little.Uint64(b[16+8*i:]))
	}
	return a, nil
}

// writeAccount writes in place: NFS shows that to whoever opens the file after it is closed, as it need not a rename.
func (d *directory) writeAccount(id uint32, a account, flags int) error {
	return vfs.WriteFile(d.FS, d.drive.AccountPath(id), flags, a.encode())
}

func (d *directory) readAccount(id uint32) (a account, err error) {
	path := d.drive.AccountPath(id)
	for range accountReads {
		var b []byte
		if b, err = vfs.ReadFile(drive.Coherent{FS: d.FS}, path, accountBytes); err != nil {
			return a, err
		}
		if a, err = decodeAccount(b); !errors.Is(err, errTorn) {
			break
		}
	}
	if err != nil {
		return a, fmt.Errorf("read %s: %w", path, err)
	}
	return a, nil
}
