package s3

import (
	"context"
	"io"
	"io/fs"
	"sync"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// Write replaces whatever has the part's name.
func (s *store) Write(ctx context.Context, header format.Header, from tier.Memory) error {
	header.PieceBytes = pieceBytes
	header.Sums = make([]uint32, header.Pieces())
	for i := range header.Sums {
		header.Sums[i] = from.Sum(header.Piece(i))
		from.Progress()
	}
	file := &upload{file: tier.Memory{Buffers: append([][]byte{header.Encode()}, from.Buffers...), Progress: from.Progress}}
	defer file.revoke()
	// Every reader checks the file's own sums, so hashing it again for the signature would only cost time.
	_, err := s.client.Client.PutObject(ctx, s.client.Bucket, s.object(header.Part), io.NewSectionReader(file, 0, header.FileBytes()), header.FileBytes(),
		minio.PutObjectOptions{DisableContentSha256: true, PartSize: s.uploadBytes})
	if err != nil {
		return s.client.Explain(ctx, "writing "+format.Name(header.Part), err)
	}
	return nil
}

// An upload lends arena memory to the client, whose goroutines may outlast a call that failed.
type upload struct {
	mu      sync.RWMutex
	file    tier.Memory
	revoked bool
}

func (u *upload) ReadAt(p []byte, offset int64) (n int, err error) {
	u.mu.RLock()
	defer u.mu.RUnlock()
	if u.revoked {
		return 0, fs.ErrClosed
	}
	for _, b := range u.file.Window(offset, int64(len(p))) {
		n += copy(p[n:], b)
	}
	u.file.Progress()
	if n < len(p) {
		return n, io.EOF
	}
	return n, nil
}

func (u *upload) revoke() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.revoked = true
}
