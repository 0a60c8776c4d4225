package drive

import (
	"cmp"
	"context"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// MarkPath returns where the empty file lies which says that some parts have an expiry. Without it, neither a scan nor a lookup reads headers.
func (f Folder) MarkPath() string { return f.root + "/expiring" }

func (d *Drive) readMark() error {
	_, err := d.system.Stat(d.MarkPath())
	d.expiring.Store(err == nil)
	return unlessGone(err)
}

// markFor goes before a part's write.
func (d *Drive) markFor(header *format.Header) error {
	if header.Form.Expiry == 0 || d.expiring.Load() {
		return nil
	}
	err := vfs.WriteFile(d.system, d.MarkPath(), unix.O_CREAT, nil)
	if err == nil {
		err = cmp.Or(d.CheckClaim(), d.system.Sync(d.root), d.measureFolder(rootSlot, d.root))
	}
	if err == nil {
		d.expiring.Store(true)
	}
	return err
}

// hasExpired leaves a header that cannot be read to the load.
func (d *Drive) hasExpired(part proto.Part) bool {
	header, err := d.Header(part)
	return err == nil && (header.Expired(d.scheduler.Now()) || d.lacksExpiry(part, header.Form))
}

// lacksExpiry reports whether a part has to have one, and has none. Hosts without a time to live can still use it.
func (d *Drive) lacksExpiry(part proto.Part, form proto.Form) bool {
	return form.Expiry == 0 && d.ttl.Applies(part)
}

// readExpiries completes a scan's files, and takes the mark away if none of them needs it.
func (d *Drive) readExpiries(ctx context.Context, files []tier.Stored, progress func()) error {
	if !d.expiring.Load() {
		return nil
	}
	unread := make([]bool, len(files))
	err := sched.Each(d.scheduler, len(files), format.Shards, func(i int) error {
		progress()
		header, err := d.Header(files[i].Part)
		if unread[i] = err != nil; err == nil {
			files[i].Expiry = header.Form.Expiry
		}
		return context.Cause(ctx)
	})
	for i, file := range files {
		if err != nil || unread[i] || file.Expiry != 0 {
			return err
		}
	}
	if d.CheckClaim() == nil {
		d.expiring.Store(false)
		_ = d.system.Remove(d.MarkPath()) // It costs only the next scan's time.
	}
	return nil
}
