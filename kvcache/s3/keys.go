package s3

import (
	"context"
	"io"
	"runtime"
	"strings"

	"github.com/minio/minio-go/v7"
	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/s3client"
)

// The keys are tried on one object in each of so many folders: the newest of so many that are listed.
const sampledFolders, listedObjects = 32, 100

// Prepare implements tier.Preparer. It refuses keys that fit no sampled object, before anything can be overwritten.
// A bucket is too large to read every header, and a marker would fall to the lifecycle rule.
func (s *store) Prepare(ctx context.Context, _ func()) error {
	if s.keysFit.Load() {
		return nil
	}
	var misfit error
	folders, err := s.sampleFolders(ctx)
	for i := 0; i < len(folders) && err == nil; i++ {
		var header *format.Header
		if header, err = s.sampleHeader(ctx, folders[i]); header != nil {
			if misfit = s.keys.Check(header.Envelope.KeyID); misfit == nil {
				break
			}
		} else if err != nil && s3client.IsMistake(err) {
			err = nil // The folder may be somebody else's, or the object archived.
		}
	}
	if err != nil {
		return s.client.Explain(ctx, "trying the keys", err)
	} else if misfit != nil {
		return tier.Outage(proto.Invalidf("%s has chunks that are %v. Mend the key file, or name another prefix", s.client, misfit))
	}
	s.keysFit.Store(true)
	return nil
}

// listSome visits the first objects that begin with prefix, or its folders, in one request if the server allows.
func (s *store) listSome(ctx context.Context, prefix string, recursive bool, visit func(minio.ObjectInfo)) error {
	listed := 0
	for object, err := range s.list(ctx, minio.ListObjectsOptions{Prefix: prefix, Recursive: recursive, MaxKeys: listedObjects}) {
		if err != nil {
			return err
		}
		visit(object)
		if listed++; listed == listedObjects {
			break
		}
	}
	return nil
}

func (s *store) sampleFolders(ctx context.Context) (folders []string, err error) {
	err = s.listSome(ctx, s.client.Prefix, false, func(object minio.ObjectInfo) {
		chunkless := strings.HasSuffix(object.Key, ".records/") || object.Key == s.client.Prefix+tombstonesFolder || object.Key == s.client.Prefix+hostsFolder
		if strings.HasSuffix(object.Key, "/") && !chunkless && len(folders) < sampledFolders {
			folders = append(folders, object.Key)
		}
	})
	return folders, err
}

// sampleHeader returns nil if the folder has no sound one.
func (s *store) sampleHeader(ctx context.Context, folder string) (*format.Header, error) {
	var newest minio.ObjectInfo
	err := s.listSome(ctx, folder, true, func(object minio.ObjectInfo) {
		if _, ok := s.partOf(object.Key); ok && !object.LastModified.Before(newest.LastModified) {
			newest = object
		}
	})
	if err != nil || newest.Size == 0 {
		return nil, err
	}
	longestHeader := format.FileBytes(proto.Form{}, proto.MaxPartBytes)
	body, _, err := (&reading{store: s, name: newest.Key}).get(ctx, 0, longestHeader)
	if isMissing(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer body.Close()
	start, err := io.ReadAll(io.LimitReader(body, longestHeader))
	header, _ := format.Decode(start)
	return header, err
}

// decrypt turns what has arrived in the arena into the part. No range waits for the header, so that cannot be done on arrival.
func (r *reading) decrypt(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(runtime.GOMAXPROCS(0))
	for piece := range r.header.Pieces() {
		group.Go(func() error {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			r.into.Progress()
			return seal.WithStage(r.header, func(stage []byte) error {
				buffers := r.into.Window(r.header.Piece(piece))
				return r.cipher.Decrypt(piece, seal.Gather(stage, buffers), buffers)
			})
		})
	}
	return group.Wait()
}
