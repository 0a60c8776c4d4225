package drive

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Write implements tier.Tier. The file does not appear once ctx has ended.
//
// Nothing is synced: a file that a power cut tears fails its checksum, and is a miss.
func (d *Drive) Write(ctx context.Context, header format.Header, from tier.Memory) error {
	path, diskBytes := d.Path(header.Part), format.DiskBytes(format.FileBytes(header.Form, header.PlainBytes))
	w := writing{Drive: d, ctx: ctx, header: &header, from: from}
	began := d.scheduler.Now()
	from.Progress()
	if err := d.CheckClaim(); err != nil {
		return err
	}
	if err := d.markFor(&header); err != nil {
		return err
	}
	err := d.withFlags(func(flags int) error {
		temp := path + d.tempSuffix()
		from.Progress()
		made, err := d.create(temp, flags, w.fill)
		if err = cmp.Or(err, context.Cause(ctx)); err == nil {
			err = d.system.Rename(temp, path)
		}
		if err == nil {
			d.setStray(path, 0)
		} else if made {
			_ = d.remove(temp, diskBytes) // Tend tries again.
		}
		return err
	})
	shard := format.Shard(header.Part.Key)
	_ = d.measureFolder(shard, d.shardPath(shard)) // The next write there measures again.
	if from.Timing != nil {
		*from.Timing = proto.Timing{IO: d.scheduler.Now().Sub(began) - w.checksum - w.paused, Checksum: w.checksum}
	}
	if errors.Is(err, fs.ErrNotExist) && d.sharer == nil {
		// A folder that has gone comes back only with Prepare, however well the others work.
		return cmp.Or(d.checkMiss(), tier.Outage(err))
	}
	return err
}

// A writing is one file being written. One thread does it, since file systems
// let only one at a time write to a file through the page cache.
type writing struct {
	*Drive
	ctx    context.Context
	header *format.Header
	from   tier.Memory

	checksum, paused time.Duration
}

// create makes a temporary file, and has fill write it.
func (d *Drive) create(path string, flags int, fill func(vfs.File) error) (made bool, err error) {
	file, err := d.system.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|flags)
	if err != nil {
		// A file system that refuses direct I/O, or a server whose answer is lost, may make the file all the same.
		return !vfs.IsGone(err), err
	}
	// The file system may have left just before, and there may be folders of the same names below it.
	if err := d.CheckClaim(); err != nil {
		file.Close()
		return d.system.Remove(path) != nil, err
	}
	if err := errors.Join(fill(file), file.Close()); err != nil {
		return true, pathError("write", path, err)
	}
	return true, nil
}

func (w *writing) fill(file vfs.File) error {
	cipher := w.keys.Begin(w.header)
	if len(w.header.Sums) > 1 {
		// One allocation costs less than one for each page. Where it fails, so may the writes, or nothing is lost.
		_ = file.Allocate(w.header.FileBytes())
	}
	var err error
	if cipher == nil {
		err = w.writePlain(file)
	} else {
		err = seal.WithStage(w.header, func(stage []byte) error { return w.writeEncrypted(file, cipher, stage) })
	}
	if err != nil {
		return err
	}
	w.from.Progress()
	header := headerBuffer(w.header.DataOffset())
	defer recycle(header)
	return vfs.WriteFull(file, w.header.EncodeInto(header), 0)
}

// pause comes before each write of data.
func (w *writing) pause() error {
	began := w.scheduler.Now()
	w.readers.giveWay()
	w.paused += w.scheduler.Now().Sub(began)
	if err := context.Cause(w.ctx); err != nil {
		return err
	}
	w.from.Progress()
	return nil
}

func (w *writing) writePlain(file vfs.File) error {
	for at, end := int64(0), proto.RoundUp(w.header.Form.Bytes); at < end; {
		if err := w.pause(); err != nil {
			return err
		}
		// Writes end on round offsets of the file, not of the data, so that the page cache can use its largest pages.
		size := min(format.PieceBytes-(w.header.DataOffset()+at)%format.PieceBytes, end-at)
		if err := w.writeRange(file, at, size); err != nil {
			return err
		}
		at += size
	}
	return nil
}

// writeRange checksums after writing, when the kernel's copy has brought the data into the CPU's cache.
func (w *writing) writeRange(file vfs.File, at, size int64) error {
	for _, b := range w.from.Window(at, size) {
		if err := vfs.WriteFull(file, b, w.header.DataOffset()+at); err != nil {
			return err
		}
		began := w.scheduler.Now()
		for len(b) > 0 {
			sum, n := &w.header.Sums[at/format.PieceBytes], min(int64(len(b)), format.PieceBytes-at%format.PieceBytes)
			*sum = crc32c.Update(*sum, b[:n])
			b, at = b[n:], at+n
		}
		w.checksum += w.scheduler.Now().Sub(began)
	}
	return nil
}

// writeEncrypted is writePlain through a stage, in which the end of each piece waits for the next, so that writes still end on round offsets.
func (w *writing) writeEncrypted(file vfs.File, cipher *seal.Cipher, stage []byte) error {
	at, waiting := w.header.DataOffset(), 0
	for piece := range w.header.Pieces() {
		if err := w.pause(); err != nil {
			return err
		}
		began := w.scheduler.Now()
		encrypted := cipher.Encrypt(piece, stage[waiting:], w.from.Window(w.header.Piece(piece)))
		w.header.Sums[piece] = crc32c.Update(0, encrypted)
		w.checksum += w.scheduler.Now().Sub(began)
		ready := stage[:waiting+len(encrypted)]
		if waiting = 0; piece < w.header.Pieces()-1 {
			waiting = int((at + int64(len(ready))) % format.PieceBytes)
		}
		if err := vfs.WriteFull(file, ready[:len(ready)-waiting], at); err != nil {
			return err
		}
		at += int64(len(ready) - waiting)
		copy(stage, ready[len(ready)-waiting:])
	}
	w.keys.Finish(cipher)
	return nil
}
