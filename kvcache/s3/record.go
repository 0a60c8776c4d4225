package s3

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"path"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// maxListedRecords is one page of a listing.
const maxListedRecords = 1000

// recordsFolder begins as the folders of the identity's chunks do, so that one prefix has them all.
func (s *store) recordsFolder(of proto.Stem) string {
	return s.client.Prefix + of.String() + ".records/"
}

func (s *store) recordObject(name proto.RecordName) string {
	return s.recordsFolder(name.Digest.Stem()) + format.RecordName(name)
}

// ListRecords implements tier.Recorder.
func (s *store) ListRecords(ctx context.Context, of *proto.Stem) (records []tier.StoredRecord, err error) {
	listed := 0
	for object, err := range s.list(ctx, minio.ListObjectsOptions{Prefix: s.recordsFolder(*of), Recursive: true, MaxKeys: s.pageKeys}) {
		if err != nil {
			return nil, s.client.Explain(ctx, "listing records", err)
		} else if name, ok := format.ParseRecordName(path.Base(object.Key)); ok && s.recordObject(name) == object.Key {
			records = append(records, tier.StoredRecord{Name: name, Bytes: object.Size, Modified: object.LastModified.UnixNano()})
		}
		if listed++; listed == maxListedRecords {
			break
		}
	}
	return records, nil
}

// ReadRecord implements tier.Recorder.
func (s *store) ReadRecord(ctx context.Context, name proto.RecordName) (r proto.Record, err error) {
	body, _, _, err := s.client.GetObject(ctx, s.client.Bucket, s.recordObject(name), minio.GetObjectOptions{})
	var b []byte
	if err == nil {
		defer body.Close()
		b, err = io.ReadAll(io.LimitReader(body, format.MaxRecordBytes+1))
	}
	if isMissing(err) {
		return r, fmt.Errorf("%w: %s has no %s", proto.ErrNotFound, s.client, format.RecordName(name))
	} else if err != nil {
		return r, s.client.Explain(ctx, "reading "+format.RecordName(name), err)
	}
	if r, err = format.DecodeNamedRecord(name, b); err != nil {
		return r, fmt.Errorf("%s: %s: %w", s.client, format.RecordName(name), err)
	}
	return r, nil
}

// WriteRecord implements tier.Recorder.
func (s *store) WriteRecord(ctx context.Context, r *proto.Record, _ func()) error {
	b := format.EncodeRecord(r)
	_, err := s.client.Client.PutObject(ctx, s.client.Bucket, s.recordObject(r.Name()), bytes.NewReader(b), int64(len(b)), minio.PutObjectOptions{DisableContentSha256: true})
	if err != nil {
		return s.client.Explain(ctx, "writing "+format.RecordName(r.Name()), err)
	}
	return nil
}
