package owner

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// refreshAfter is when a backend gets a record again with a part, so that a bucket's lifecycle rule does not take it long before its chunks.
const refreshAfter = time.Hour

// filings are a tier's records, as far as the owner knows. They follow the parts of their identity, so a mere announcement writes nothing.
type filings struct {
	// recorder is nil for a tier that keeps none.
	recorder tier.Recorder
	// filed has all that a directory may have, and those that this owner has given a backend.
	filed map[proto.RecordName]*filing
	// refused is when the log last told of one that was not written.
	refused time.Time
}

type filing struct {
	// content is nil unless the tier is known to have that, since a moment.
	content *proto.Record
	since   moment
	// retry is the earliest moment for another write.
	retry     moment
	diskBytes int64
	// busy is set while it is written or removed.
	busy bool
}

func (t *openTier) filing(name proto.RecordName) *filing {
	if t.filed[name] == nil {
		t.filed[name] = new(filing)
	}
	return t.filed[name]
}

func (t *openTier) now() moment { return t.owner.momentOf(t.owner.scheduler.Now()) }

// lacks reports whether a record is to be written now. A backend gets only those announced here, so that splits which nobody uses can age out of it.
func (t *openTier) lacks(r *record) bool {
	f := t.filed[r.name]
	switch {
	case t.dir == nil && !r.announced:
		return false
	case f == nil:
		return true
	case f.content != nil && f.content != r.Record && f.content.Equal(r.Record):
		f.content = r.Record // The next comparison is quick.
	}
	return !f.busy && t.now() >= f.retry && (f.content != r.Record || t.dir == nil && t.now()-f.since >= refreshAfter)
}

// fileRecords writes those of an identity that the tier lacks. While the cap is being restored, the directory's next tick does.
func (t *openTier) fileRecords(op *operation, of proto.Stem) {
	o := t.owner
	for left := proto.MaxSplits; left > 0 && t.recorder != nil && op.ctx.Err() == nil; left-- {
		id := o.identities.byStem[of]
		if id == nil || t.dir != nil && o.disk.bytes() > o.config.CapacityBytes {
			return
		}
		known := id.records
		i := slices.IndexFunc(known, t.lacks)
		if i < 0 {
			return
		}
		content, f := known[i].Record, t.filing(known[i].name)
		write := func() error {
			return op.call(func() error { return t.recorder.WriteRecord(op.ctx, content, op.progress) })
		}
		var err error
		if f.busy, f.content = true, nil; t.dir != nil {
			err = t.dir.enterRecord(op, f, format.DiskBytes(int64(len(format.EncodeRecord(content)))), write)
		} else {
			err = write()
		}
		if f.busy = false; err == nil {
			f.content, f.since = content, t.now()
		} else if f.retry = t.now() + o.config.retryPause(); o.mayWarn(&t.refused) {
			o.config.Log.Warn("an identity's record did not reach "+t.name+", so engines of other parallel sizes may miss its chunks there", "error", err)
		}
	}
}

var errRecordsShare = errors.New("records take their share of the capacity already")

// enterRecord makes room for a record, and has write write it. The directory counts it as overhead from then on.
func (d *directory) enterRecord(op *operation, f *filing, diskBytes int64, write func() error) error {
	total := diskBytes - f.diskBytes
	for _, other := range d.filed {
		total += other.diskBytes
	}
	if total > d.owner.config.CapacityBytes/int64(len(d.owner.disk.dirs))/tier.RecordsDivisor {
		return errRecordsShare
	}
	f.diskBytes = max(f.diskBytes, diskBytes)
	return d.withRoom(op, diskBytes, write)
}

// withRoom makes room for a file that will count as overhead, and has write write it.
func (d *directory) withRoom(op *operation, diskBytes int64, write func() error) error {
	reserved, err := d.makeRoom(op, nil, diskBytes+tier.GrowthBytes)
	if err == nil {
		err = write()
	}
	d.reserve(-reserved)
	d.landedBytes += reserved
	return err
}

// listRecords returns a tier's, the newest first, and notes which of those that it should have are gone.
func (t *openTier) listRecords(op *operation, of *proto.Stem) (listed []tier.StoredRecord, err error) {
	began := t.now()
	if err = op.call(func() (err error) { listed, err = t.recorder.ListRecords(op.ctx, of); return err }); err != nil {
		return nil, err
	}
	tier.NewestFirst(listed)
	present := map[proto.RecordName]bool{}
	for _, r := range listed {
		if present[r.Name] = true; t.dir != nil {
			f := t.filing(r.Name)
			f.diskBytes = max(f.diskBytes, format.DiskBytes(r.Bytes))
		}
	}
	for name, f := range t.filed {
		if !present[name] && f.since < began && (of == nil || name.Digest.Stem() == *of) {
			f.content = nil
		}
	}
	return listed, nil
}

// readRecord returns nil for one that cannot be read, which costs only misses.
func (t *openTier) readRecord(op *operation, name proto.RecordName) *proto.Record {
	var found proto.Record
	err := op.call(func() (err error) { found, err = t.recorder.ReadRecord(op.ctx, name); return err })
	if err == nil {
		return &found
	} else if !errors.Is(err, proto.ErrNotFound) && op.ctx.Err() == nil && t.owner.mayWarn(&t.refused) {
		t.owner.config.Log.Warn("a record in "+t.name+" cannot be read, until an engine that stores there replaces it", "error", err)
	}
	return nil
}

// scanRecords goes before the scan of the parts, which may take long.
func (d *directory) scanRecords(op *operation) error {
	defer d.owner.identities.heard.Raise()
	listed, err := d.listRecords(op, nil)
	// The newest are the last to be learnt, and so the last to be dropped.
	for _, r := range slices.Backward(listed[:min(len(listed), proto.MaxRecords)]) {
		if op.ctx.Err() != nil {
			break
		}
		began := d.now()
		content := d.readRecord(op, r.Name)
		if f := d.filing(r.Name); !f.busy && f.since <= began {
			f.content, f.since = content, d.now()
		}
		if content != nil {
			d.owner.identities.learn(*content)
		}
	}
	d.recordsScanned = op.term.Err() == nil
	_ = d.removeRecords(op, overlong) // The next tick tries again.
	return err
}

// overlong is for a file that can be no record. Kept, it could take the whole capacity.
func overlong(_ proto.RecordName, f *filing) bool {
	return f.diskBytes > format.DiskBytes(format.MaxRecordBytes)
}

// pruneRecords removes those that the owner has dropped. One that it could not read stays as long as its identity.
func (d *directory) pruneRecords(op *operation) error {
	if len(d.filed) == 0 {
		return nil
	}
	known := &d.owner.identities
	_, err := d.listRecords(op, nil)
	return cmp.Or(err, d.removeRecords(op, func(name proto.RecordName, f *filing) bool {
		return overlong(name, f) || known.find(name) == nil && (f.content != nil || known.byStem[name.Digest.Stem()] == nil)
	}))
}

// mendRecords is for identities whose chunks were written before their records were known, or whose records' files have gone.
func (d *directory) mendRecords(op *operation) {
	for _, id := range d.owner.identities.sorted() {
		if id.files > 0 && id.open() && d.owner.disk.unmeasured == 0 && d.fullness() != refusing {
			d.fileRecords(op, id.namespace.Stem())
		}
	}
}

// removeRecords leaves those that are being written or removed.
func (d *directory) removeRecords(op *operation, unwanted func(proto.RecordName, *filing) bool) (failure error) {
	for _, name := range slices.SortedFunc(maps.Keys(d.filed), proto.RecordName.Compare) {
		f := d.filed[name]
		if f == nil || f.busy || d.state == down || !unwanted(name, f) {
			continue
		}
		f.busy = true
		err := op.call(func() error { return d.files.RemoveRecord(name) })
		if f.busy, f.content = false, nil; err == nil {
			delete(d.filed, name)
		}
		if failure = cmp.Or(failure, err); op.ctx.Err() != nil {
			return context.Cause(op.ctx)
		}
	}
	return failure
}
