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
	"github.com/telpher-io/telpher/internal/cache/seal"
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
	} else if err == nil && d.lacksExpiry(p, form) {
		return proto.Form{}, fmt.Errorf("%w: %s was written without a time to live", proto.ErrNotFound, d.Path(p))
	}
	return form, err
}

// Serves reports whether a part has a file whose header Read would accept.
func (d *Drive) Serves(p proto.Part, plainBytes int64) bool {
	header, err := d.guarded().Header(p)
	if err == nil {
		_, err = d.keys.Open(header)
	}
	return err == nil && header.Serves(plainBytes, d.scheduler.Now()) == nil && !d.lacksExpiry(p, header.Form)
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
	cipher       *seal.Cipher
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
	timing, err := r.piece(i - 1)
	r.io.Add(int64(timing.IO))
	r.checksum.Add(int64(timing.Checksum))
	if err != nil {
		r.fail(pathError("read", r.folder.Path(r.part), err))
	}
	return 0
}

func (r *reading) piece(i int) (proto.Timing, error) {
	buffers := r.into.Window(r.header.Piece(i))
	if r.cipher != nil {
		return readEncrypted(r.scheduler, r.file, r.header, r.cipher, i, buffers)
	}
	var stage []byte
	if stagedReads && r.flags&unix.O_DIRECT == 0 {
		pooled := stages.Get().(*[stageBytes]byte)
		defer stages.Put(pooled)
		stage = pooled[:]
	}
	return readPiece(r.scheduler, r.file, r.header, i, buffers, stage)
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
	r.cipher, err = r.folder.keys.Open(r.header)
	if err := cmp.Or(err, r.header.Serves(r.plainBytes, began), r.into.CheckRoom(r.header.Form)); err != nil {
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
			if err := readAll(file, into, offset); err != nil {
				return timing, err
			}
			read := clock.Now()
			if stage != nil {
				sum = crc32c.Copy(sum, b, into)
			} else {
				sum = crc32c.Update(sum, into)
			}
			b, offset = b[len(into):], offset+int64(len(into))
			timing.IO += read.Sub(began)
			timing.Checksum += clock.Now().Sub(read)
		}
	}
	return timing, header.CheckPiece(piece, sum)
}

// readEncrypted is readPiece for an encrypted file. The tag shows all that the checksum would.
func readEncrypted(clock sched.Scheduler, file vfs.File, header *format.Header, cipher *seal.Cipher, piece int, buffers [][]byte) (timing proto.Timing, err error) {
	err = seal.WithStage(header, func(stage []byte) error {
		offset, size := header.Piece(piece)
		began := clock.Now()
		if err := readAll(file, stage[:size], header.DataOffset()+offset); err != nil {
			return err
		}
		read := clock.Now()
		err := cipher.Decrypt(piece, stage[:size], buffers)
		timing = proto.Timing{IO: read.Sub(began), Checksum: clock.Now().Sub(read)}
		return err
	})
	return timing, err
}

func readAll(file vfs.File, b []byte, offset int64) error {
	n, err := vfs.ReadFull(file, b, offset)
	if err == nil && n < len(b) {
		return fmt.Errorf("%w: the file ends after %d bytes", proto.ErrCorrupt, offset+int64(n))
	}
	return err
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
