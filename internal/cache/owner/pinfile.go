package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// A pinFile is one directory's copy of the list of pins.
type pinFile struct {
	// version is the list's that it has. read is set once a scan has taken its pins in, which a later scan must not repeat.
	version      uint64
	read, saving bool
	// failure is the last write's.
	failure error
	ended   sched.Signal
}

var errPinsShare = errors.New("the list would take more than its share of the capacity")

func (d *directory) scanPins(op *operation) error {
	var list []format.Pin
	err := op.call(func() (err error) { list, err = d.files.ReadPins(); return err })
	if errors.Is(err, proto.ErrCorrupt) {
		d.owner.config.Log.Warn("the pins in "+d.name+" are lost", "error", err)
		d.owner.pins.version++
	} else if err != nil {
		return err
	}
	if !d.pins.read {
		d.owner.pins.restore(list)
	}
	d.pins.read = true
	return nil
}

// savePins starts a write of the list, if the directory lacks it and can take it now.
func (d *directory) savePins() {
	o, file := d.owner, &d.pins
	if file.saving || file.version == o.pins.version || d.state != up || o.disk.unmeasured > 0 {
		return
	}
	file.saving = true
	stuck := func(cause error) { file.failure = cause; file.ended.Raise() }
	file.failure = nil
	o.perform(d.openTier, 0, stuck, func(op *operation) {
		version, encoded := o.pins.version, format.EncodePins(o.pins.list())
		err, bytes := errPinsShare, format.DiskBytes(int64(len(encoded)))
		if bytes <= o.config.CapacityBytes/int64(len(o.disk.dirs))/tier.RecordsDivisor {
			err = d.withRoom(op, bytes, func() error { return op.call(func() error { return d.files.WritePins(encoded) }) })
		}
		if file.saving, file.failure = false, err; err == nil {
			file.version = version
		}
		file.ended.Raise()
	})
}

// awaitPins waits until each directory has the list as it is now, or has failed. Those that are being scanned get it later.
func (k *disk) awaitPins(ctx context.Context) (failure error) {
	version, saved := k.owner.pins.version, k.scanning() || len(k.dirs) == 0
	for _, d := range k.dirs {
		d.savePins()
	}
	for _, d := range k.dirs {
		for d.pins.saving && d.pins.failure == nil && d.pins.version < version {
			if err := k.owner.await(ctx, d.pins.ended.Next()); err != nil {
				return err
			} else if d.pins.failure == nil && d.pins.version < version {
				d.savePins() // That write was of an earlier list.
			}
		}
		saved, failure = saved || d.pins.version >= version, cmp.Or(failure, d.pins.failure, d.failure)
	}
	if saved {
		return nil
	}
	return fmt.Errorf("it holds for now, but would not outlast a restart, since no directory has taken the list of pins: %w", cmp.Or(failure, proto.ErrUnavailable))
}
