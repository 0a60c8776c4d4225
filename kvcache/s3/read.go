package s3

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync/atomic"
	"time"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/crc32c"
	"github.com/telpher-io/telpher/internal/s3client"
)

// These are the failures that another attempt may mend.
var (
	errReplaced    = errors.New("the object keeps changing while it is read")
	errOtherLayout = errors.New("the object has pieces, or a header, of another size")
	errBroken      = errors.New("the download broke off")
)

func (s *store) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (_ proto.Form, err error) {
	longest := format.Header{Part: part, Form: proto.Form{Bytes: plainBytes}, PlainBytes: plainBytes}
	longest.Lay(s.keys.Encrypts())
	for range s3client.Attempts {
		r := &reading{store: s, name: s.object(part), longest: longest, into: into}
		if err = r.run(ctx); err == nil {
			r.header.Form.Expiry = r.expiry
			return r.header.Form, nil
		} else if errors.Is(err, errOtherLayout) {
			longest.PieceBytes, longest.Format1, longest.Encrypted = r.header.PieceBytes, r.header.Format1, r.header.Encrypted
		} else if !errors.Is(err, errReplaced) && !errors.Is(err, errBroken) {
			break
		}
	}
	switch {
	case isMissing(err):
		return proto.Form{}, fmt.Errorf("%w: %s has no %s", proto.ErrNotFound, s.client, format.Name(part))
	case errors.Is(err, proto.ErrCorrupt) || errors.Is(err, format.ErrExpired):
		// A later release can still read its own objects, and so can a host that has their key.
		if !errors.Is(err, format.ErrNewer) && !seal.NeedsKey(err) {
			s.Discard(ctx, part)
		}
		return proto.Form{}, fmt.Errorf("%s: %s: %w", s.client, format.Name(part), err)
	}
	return proto.Form{}, s.client.Explain(ctx, "reading "+format.Name(part), err)
}

// Discard may take a sound object that has just replaced the damaged one, which costs a miss.
func (s *store) Discard(ctx context.Context, part proto.Part) {
	err := s.client.RemoveObject(ctx, s.client.Bucket, s.object(part), minio.RemoveObjectOptions{})
	if err != nil && ctx.Err() == nil {
		s.undeleted.Do(func() {
			s.log.Warn("damaged objects stay in S3, where lookups find them", "error", s.client.Explain(ctx, "removing "+format.Name(part), err))
		})
	}
}

// A reading is one attempt at an object. No range waits for the header: they cut up the longest object that the part
// can have, each ends where its answer says that the object does, and their checksums are compared with the header at the end.
type reading struct {
	*store
	name    string
	longest format.Header
	into    tier.Memory

	header *format.Header
	cipher *seal.Cipher
	sums   []uint32
	// expiry is the header's, or what the time to live leaves of it.
	expiry int64
	// objectBytes is 0 until a range has learnt it. Those beyond it that have yet to start are not asked for.
	objectBytes atomic.Int64
}

func (r *reading) run(ctx context.Context) error {
	pieces, step := r.longest.Pieces(), int(max(1, r.rangeBytes/r.longest.PieceBytes))
	r.sums = make([]uint32, pieces)
	versions := make([]version, (pieces+step-1)/step)
	group, ranging := errgroup.WithContext(ctx)
	unstarted := r.ranges.admit(ranging, len(versions), r.into.Progress, func(i int) {
		group.Go(func() (err error) {
			defer r.ranges.leave()
			versions[i], err = r.readRange(ranging, i*step, min(pieces, (i+1)*step))
			return err
		})
	})
	if err := cmp.Or(group.Wait(), unstarted); err != nil {
		return err
	}
	pieces = r.header.Pieces()
	if len(slices.Compact(versions[:(pieces+step-1)/step])) > 1 {
		return errReplaced
	}
	for i, sum := range r.sums[:pieces] {
		if err := r.header.CheckPiece(i, sum); err != nil {
			return err
		}
	}
	if r.cipher != nil {
		return r.decrypt(ctx)
	}
	return nil
}

// A version tells whether two ranges came from the same object.
type version struct {
	etag  string
	bytes int64
	// modified is in Unix seconds.
	modified int64
}

// expiryOf applies the time to live to an object that was written with a longer one, or none.
func (s *store) expiryOf(header *format.Header, v version) int64 {
	return s.ttl.Limit(header.Part, header.Form.Expiry, time.Unix(v.modified, 0))
}

// readRange reads what there is of the pieces from first to before end, and the header with the very first.
// Only the header can tell what is wrong with an object of an impossible length, so the other ranges just return its version.
func (r *reading) readRange(ctx context.Context, first, end int) (version, error) {
	offset, _ := r.longest.Piece(first)
	last, lastBytes := r.longest.Piece(end - 1)
	from, to := r.longest.DataOffset()+offset, r.longest.DataOffset()+last+lastBytes
	if first == 0 {
		from = 0
	} else if known := r.objectBytes.Load(); known != 0 && known <= from {
		return version{}, nil
	}
	body, v, err := r.get(ctx, from, to)
	if err != nil {
		return v, err
	}
	defer body.Close()
	r.objectBytes.CompareAndSwap(0, v.bytes)
	if first == 0 {
		err = r.readHeader(body, min(to, v.bytes), v)
	} else if v.bytes > r.longest.FileBytes() || v.bytes%proto.PageBytes != 0 {
		return v, nil
	}
	found := r.longest
	found.Form.Bytes = max(0, v.bytes-found.DataOffset())
	for piece := first; piece < min(end, found.Pieces()) && err == nil; piece++ {
		r.sums[piece], err = r.readPiece(body, r.into.Window(found.Piece(piece)))
	}
	return v, err
}

// get takes an object that ends before from for an empty one.
func (r *reading) get(ctx context.Context, from, to int64) (io.ReadCloser, version, error) {
	var opts minio.GetObjectOptions
	if err := opts.SetRange(from, to-1); err != nil {
		return nil, version{}, err
	}
	body, info, headers, err := r.client.GetObject(ctx, r.client.Bucket, r.name, opts)
	if minio.ToErrorResponse(err).StatusCode == http.StatusRequestedRangeNotSatisfiable {
		return http.NoBody, version{}, nil
	}
	if err != nil {
		return nil, version{}, err
	}
	v := version{info.ETag, info.Size, info.LastModified.Unix()}
	var first, last int64
	answered := headers.Get("Content-Range")
	if answered != "" {
		_, err = fmt.Sscanf(answered, "bytes %d-%d/%d", &first, &last, &v.bytes)
	}
	if err != nil || first != from || v.bytes < 0 {
		body.Close()
		return nil, v, fmt.Errorf("asked for bytes %d to %d, the server sent the range %q", from, to-1, answered)
	}
	return body, v, nil
}

func (r *reading) readHeader(body io.Reader, bodyBytes int64, v version) (err error) {
	start := make([]byte, min(proto.PageBytes, bodyBytes))
	if err := r.fill(body, start); err != nil {
		return err
	}
	if size, err := format.HeaderBytes(start); err == nil && size > proto.PageBytes {
		rest := make([]byte, min(size, bodyBytes)-int64(len(start)))
		if err := r.fill(body, rest); err != nil {
			return err
		}
		start = append(start, rest...)
	}
	if r.header, err = format.Decode(start); err != nil {
		return err
	}
	r.cipher, err = r.keys.Open(r.header)
	if err := cmp.Or(r.header.Describes(r.longest.Part, v.bytes), err, r.header.Serves(r.longest.PlainBytes, time.Now())); err != nil {
		return err
	}
	if r.expiry = r.expiryOf(r.header, v); r.expiry != 0 && time.Now().Unix() >= r.expiry {
		return format.ErrExpired
	}
	if r.header.PieceBytes != r.longest.PieceBytes || r.header.DataOffset() != r.longest.DataOffset() {
		return errOtherLayout
	}
	return nil
}

// readPiece checksums each buffer right after it has arrived, while it is still in the CPU's cache.
func (r *reading) readPiece(body io.Reader, buffers [][]byte) (sum uint32, err error) {
	for _, b := range buffers {
		if err := r.fill(body, b); err != nil {
			return 0, err
		}
		sum = crc32c.Update(sum, b)
	}
	return sum, nil
}

func (r *reading) fill(body io.Reader, b []byte) error {
	if _, err := io.ReadFull(body, b); err != nil {
		return fmt.Errorf("%w: %w", errBroken, err)
	}
	r.ranges.moves.Add(1)
	r.into.Progress()
	return nil
}
