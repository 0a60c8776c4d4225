package drive

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Read implements tier.Tier.
func (d *Drive) Read(ctx context.Context, p proto.Part, plainBytes int64, into tier.Memory) (form proto.Form, err error) {
	err = d.withFlags(func(flags int) error {
		r := &reading{scheduler: d.scheduler, folder: d.guarded(), part: p, plainBytes: plainBytes, flags: flags, into: into}
		r.ctx, r.fail = context.WithCancelCause(ctx)
		defer r.fail(nil)
		err := d.readers.run(r.ctx, into.Party, r.step)
		if r.file != nil {
			r.file.Close()
		}
		if err == nil {
			form = r.header.Form
		}
		if into.Timing != nil {
			*into.Timing = proto.Timing{IO: time.Duration(r.io.Load()), Checksum: time.Duration(r.checksum.Load())}
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) {
		err = cmp.Or(d.checkMiss(), fmt.Errorf("%w: %w", proto.ErrNotFound, err))
	}
	return form, err
}

// Serves reports whether a part has a file whose header Read would accept.
func (d *Drive) Serves(p proto.Part, plainBytes int64) bool {
	header, err := d.guarded().Header(p)
	return err == nil && header.Serves(plainBytes, d.scheduler.Now()) == nil
}

// A reading is one file being read by several threads, a piece at a time.
type reading struct {
	ctx        context.Context
	fail       context.CancelCauseFunc
	folder     Folder
	part       proto.Part
	plainBytes int64
	flags      int
	into       tier.Memory
	scheduler  sched.Scheduler

	file         vfs.File
	header       *format.Header
	io, checksum atomic.Int64
}

// step opens the file first, and then reads each piece.
func (r *reading) step(i int) (more int) {
	if r.ctx.Err() != nil {
		return 0
	}
	r.into.Progress()
	if i == 0 {
		return r.open()
	}
	offset, size := r.header.Piece(i - 1)
	var stage []byte
	if stagedReads && r.flags&unix.O_DIRECT == 0 {
		pooled := stages.Get().(*[stageBytes]byte)
		defer stages.Put(pooled)
		stage = pooled[:]
	}
	timing, err := readPiece(r.scheduler, r.file, r.header, i-1, r.into.Window(offset, size), stage)
	r.io.Add(int64(timing.IO))
	r.checksum.Add(int64(timing.Checksum))
	if err != nil {
		r.fail(pathError("read", r.folder.Path(r.part), err))
	}
	return 0
}

func (r *reading) open() (pieces int) {
	began := r.scheduler.Now()
	var err error
	r.file, r.header, err = r.folder.open(r.part, r.flags)
	r.io.Add(int64(r.scheduler.Now().Sub(began)))
	if err != nil {
		r.fail(err)
		return 0
	}
	if err := cmp.Or(r.header.Serves(r.plainBytes, began), r.into.CheckRoom(r.header.Form)); err != nil {
		r.fail(pathError("read", r.folder.Path(r.part), err))
		return 0
	}
	return r.header.Pieces()
}

// readPiece checksums each buffer right after reading it, while it is still in the CPU's cache.
// If there is a stage, it reads into that instead, and copies from there while it checksums.
func readPiece(clock sched.Scheduler, file vfs.File, header *format.Header, piece int, buffers [][]byte, stage []byte) (timing proto.Timing, err error) {
	offset, _ := header.Piece(piece)
	offset += header.DataOffset()
	var sum uint32
	for _, b := range buffers {
		for len(b) > 0 {
			into := b
			if stage != nil {
				into = stage[:min(len(stage), len(b))]
			}
			began := clock.Now()
			n, err := vfs.ReadFull(file, into, offset)
			if err != nil {
				return timing, err
			}
			if offset += int64(n); n < len(into) {
				return timing, fmt.Errorf("%w: the file ends after %d bytes", proto.ErrCorrupt, offset)
			}
			read := clock.Now()
			if stage != nil {
				sum = crc32c.Copy(sum, b, into)
			} else {
				sum = crc32c.Update(sum, into)
			}
			b = b[n:]
			timing.IO += read.Sub(began)
			timing.Checksum += clock.Now().Sub(read)
		}
	}
	return timing, header.CheckPiece(piece, sum)
}

// open opens a part's file and checks its header against its name and length.
func (f Folder) open(p proto.Part, flags int) (vfs.File, *format.Header, error) {
	path := f.Path(p)
	file, err := f.system.Open(path, unix.O_RDONLY|flags)
	if err != nil {
		return nil, nil, err
	}
	header, err := f.readHeader(file, p)
	if err != nil {
		file.Close()
		return nil, nil, pathError("read", path, err)
	}
	return file, header, nil
}

func (f Folder) readHeader(file vfs.File, p proto.Part) (*format.Header, error) {
	info, err := file.Info()
	if err != nil {
		return nil, err
	}
	if doubt := f.trust.doubt(info); doubt != "" {
		return nil, fmt.Errorf("%w, or may be forged: %s", proto.ErrCorrupt, doubt)
	}
	fileBytes := info.Bytes
	page := headerBuffer(proto.PageBytes)
	defer recycle(page)
	start, err := readStart(file, page, fileBytes)
	if err != nil {
		return nil, err
	}
	if size, err := format.HeaderBytes(start); err == nil && size > proto.PageBytes {
		if start, err = readStart(file, headerBuffer(size), fileBytes); err != nil {
			return nil, err
		}
	}
	header, err := format.Decode(start)
	if err != nil {
		return nil, err
	}
	return header, header.Describes(p, fileBytes)
}

// readStart fills b from the start of a file, and returns as much of it as the file has.
func readStart(file vfs.File, b []byte, fileBytes int64) ([]byte, error) {
	if fileBytes < int64(len(b)) {
		// Direct I/O would refuse a second read from where this one ends.
		n, err := file.Read(b, 0)
		return b[:max(n, 0)], err
	}
	n, err := vfs.ReadFull(file, b, 0)
	return b[:n], err
}

// Header returns the checked header of a part's file.
func (f Folder) Header(p proto.Part) (*format.Header, error) {
	file, header, err := f.open(p, 0)
	if err != nil {
		return nil, err
	}
	return header, file.Close()
}

// Verify reads all of a part's file and checks it. If the part is coded, it passes the stored bytes to decode. It grows *buffer as needed.
func (f Folder) Verify(p proto.Part, buffer *[]byte, decode func(codec uint8, stored []byte, plainBytes int64) error) error {
	file, header, err := f.open(p, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	coded := header.Form.Codec != 0
	room := min(header.PieceBytes, proto.RoundUp(header.Form.Bytes))
	if coded {
		room = proto.RoundUp(header.Form.Bytes)
	}
	if int64(len(*buffer)) < room {
		*buffer = make([]byte, room)
	}
	for piece := range header.Pieces() {
		offset, size := header.Piece(piece)
		if _, err := readPiece(sched.Real{}, file, header, piece, [][]byte{(*buffer)[offset%room:][:size]}, nil); err != nil {
			return pathError("read", f.Path(p), err)
		}
	}
	if coded {
		if err := decode(header.Form.Codec, (*buffer)[:header.Form.Bytes], header.PlainBytes); err != nil {
			return pathError("read", f.Path(p), fmt.Errorf("%w: %w", proto.ErrCorrupt, err))
		}
	}
	return nil
}
