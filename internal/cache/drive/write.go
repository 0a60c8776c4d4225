package drive

import (
	"context"
	"errors"
	"io"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// GrowthBytes is the most that a folder grows by when a file is added to it.
const GrowthBytes = 3 * proto.PageBytes

// Write stores buffers, which hold header.DataBytes in whole pages, and fills in the
// header's pieces. The file appears whole or not at all, and not once ctx has ended.
//
// Nothing is synced: a file that a power cut tears fails its checksum, and is a miss.
func (d *Drive) Write(ctx context.Context, header format.Header, buffers [][]byte, progress func()) (proto.Timing, error) {
	header.PieceBytes = format.PieceBytes
	header.Sums = make([]uint32, header.Pieces())
	path := d.Path(header.Part)
	w := writing{ctx: ctx, readers: d.readers, header: &header, buffers: buffers, progress: progress}
	began := time.Now()
	err := d.withFlags(func(flags int) error {
		temp := path + d.tempSuffix()
		err := w.create(d.system, temp, flags)
		if err == nil {
			err = d.system.Rename(temp, path)
		}
		if err != nil {
			_ = d.remove(temp, format.DiskBytes(header.FileBytes())) // Sweep tries again.
			return err
		}
		d.setStray(path, 0)
		return nil
	})
	shard := format.Shard(header.Part.Key)
	d.measureFolder(shard, d.shardPath(shard))
	return proto.Timing{IO: time.Since(began) - w.checksum - w.paused, Checksum: w.checksum}, err
}

// A writing is one file being written. One thread does it, since file systems
// let only one at a time write to a file through the page cache.
type writing struct {
	ctx      context.Context
	readers  *readers
	header   *format.Header
	buffers  [][]byte
	progress func()

	checksum, paused time.Duration
}

func (w *writing) create(system System, path string, flags int) error {
	w.progress()
	file, err := system.Open(path, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|flags)
	if err != nil {
		return err
	}
	if err := errors.Join(w.fill(file), file.Close()); err != nil {
		return pathError("write", path, err)
	}
	return context.Cause(w.ctx)
}

func (w *writing) fill(file File) error {
	if len(w.header.Sums) > 1 {
		// One allocation costs less than one for each page. Where it fails, so may the writes, or nothing is lost.
		_ = file.Allocate(w.header.FileBytes())
	}
	clear(w.header.Sums)
	for at, end := int64(0), proto.RoundUp(w.header.DataBytes); at < end; {
		began := time.Now()
		w.readers.giveWay()
		w.paused += time.Since(began)
		if err := context.Cause(w.ctx); err != nil {
			return err
		}
		w.progress()
		// Writes end on round offsets of the file, not of the data, so that the page cache can use its largest pages.
		size := min(format.PieceBytes-(w.header.DataOffset()+at)%format.PieceBytes, end-at)
		if err := w.writeRange(file, at, size); err != nil {
			return err
		}
		at += size
	}
	w.progress()
	header := headerBuffer(w.header.DataOffset())
	defer recycle(header)
	return WriteFull(file, w.header.EncodeInto(header), 0)
}

// writeRange checksums after writing, when the kernel's copy has brought the data into the CPU's cache.
func (w *writing) writeRange(file File, at, size int64) error {
	for _, b := range Window(w.buffers, at, size) {
		if err := WriteFull(file, b, w.header.DataOffset()+at); err != nil {
			return err
		}
		began := time.Now()
		for len(b) > 0 {
			sum, n := &w.header.Sums[at/format.PieceBytes], min(int64(len(b)), format.PieceBytes-at%format.PieceBytes)
			*sum = crc32c.Update(*sum, b[:n])
			b, at = b[n:], at+n
		}
		w.checksum += time.Since(began)
	}
	return nil
}

// WriteFull writes all of b, or returns an error.
func WriteFull(file File, b []byte, offset int64) error {
	for len(b) > 0 {
		n, err := file.Write(b, offset)
		if err != nil {
			return err
		}
		if n == 0 {
			return io.ErrShortWrite
		}
		b, offset = b[n:], offset+int64(n)
	}
	return nil
}
