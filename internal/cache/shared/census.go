package shared

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A census lists the directory: it corrects the accounts, orders the victims, and removes what dead owners left unfinished.
type census struct {
	done chan struct{}
	err  error
}

// A victim is the files of one chunk, by rank. Use shows in the time of the first.
type victim []tier.Stored

func (v victim) diskBytes() (total int64) {
	for _, file := range v {
		total += format.DiskBytes(file.Bytes)
	}
	return total
}

func (v victim) modified() (newest int64) {
	for _, file := range v {
		newest = max(newest, file.Modified)
	}
	return newest
}

// startCensus returns the one that is running, or a new one. The mutex is held.
func (d *directory) startCensus() *census {
	if d.census != nil {
		return d.census
	}
	c := &census{done: make(chan struct{})}
	d.census = c
	started := d.spawn(func() {
		c.err = d.count()
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.census = nil; c.err != nil && d.books != nil {
			d.books.censusDue = 0
		}
		close(c.done)
	})
	if !started {
		c.err = proto.ErrClosed
		close(c.done)
	}
	return c
}

func (d *directory) awaitCensus(ctx context.Context, progress func()) error {
	d.mu.Lock()
	c := d.startCensus()
	d.mu.Unlock()
	if err := d.await(ctx, c.done, progress); err != nil {
		return err
	}
	return c.err
}

// count errs towards too much, since owners go on writing and evicting while it lists: what they
// add from its start on counts as new, and only what they remove after its end counts as freed.
func (d *directory) count() error {
	var b *books
	var before totals
	err := d.inTurn(d.life, func() {}, func() (err error) {
		if b, err = d.exchange(0); err == nil {
			d.mu.Lock()
			defer d.mu.Unlock()
			before, b.censusDue = b.sum(), censusBeats
		}
		return err
	})
	if err != nil {
		return err
	}
	// A time that NFS has cached does no harm here, since a victim's is checked again.
	listing, err := drive.NewFolder(d.FS, d.Dir).List(d.life, d.scheduler, func() { d.steps.Add(1) })
	if err != nil {
		return err
	}
	recordBytes := d.pruneRecords(listing)
	totalBytes, victims := victim(listing.Files).diskBytes(), drive.ByChunk(listing.Files)
	slices.SortFunc(victims, func(a, b []tier.Stored) int { return cmp.Compare(victim(a).modified(), victim(b).modified()) })
	return d.inTurn(d.life, func() {}, func() error {
		if now, err := d.exchange(0); err != nil || now != b {
			return err
		}
		if err := d.removeAbandoned(b, listing.Temporary); err != nil {
			return err
		}
		d.mu.Lock()
		defer d.mu.Unlock()
		b.offset, b.counted = totalBytes+recordBytes-before.landed+b.sum().removed, true
		b.victims, b.victimBytes = victims, totalBytes
		return nil
	})
}

// removeAbandoned removes the temporary files whose writer has no account. They were listed before
// the accounts were read, and an owner makes its account before its first file. It has the turn.
func (d *directory) removeAbandoned(b *books, paths []string) error {
	for _, path := range paths {
		if id := format.TempWriter(filepath.Base(path)); id != b.id && b.others[id] == nil {
			d.steps.Add(1)
			if err := d.FS.Remove(path); err != nil && !vfs.IsGone(err) {
				return err
			}
		}
	}
	return nil
}
