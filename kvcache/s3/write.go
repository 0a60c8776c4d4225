package s3

import (
	"context"
	"io"
	"io/fs"
	"sync"

	"github.com/minio/minio-go/v7"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/crc32c"
)

// Write replaces whatever has the part's name.
func (s *store) Write(ctx context.Context, header format.Header, from tier.Memory) error {
	if err := s.Prepare(ctx, nil); err != nil {
		return err
	}
	cipher := s.complete(&header, from)
	file := &upload{cipher: cipher, dataOffset: header.DataOffset(), file: tier.Memory{Buffers: append([][]byte{header.Encode()}, from.Buffers...), Progress: from.Progress}}
	defer file.revoke()
	// Every reader checks the file's own sums, so hashing it again for the signature would only cost time.
	_, err := s.client.Client.PutObject(ctx, s.client.Bucket, s.object(header.Part), io.NewSectionReader(file, 0, header.FileBytes()), header.FileBytes(),
		minio.PutObjectOptions{DisableContentSha256: true, PartSize: s.uploadBytes})
	if err != nil {
		return s.client.Explain(ctx, "writing "+format.Name(header.Part), err)
	}
	return nil
}

// complete gives the header its checksums and tags, which go before the data, and returns the cipher if there is one.
func (s *store) complete(header *format.Header, from tier.Memory) *seal.Cipher {
	cipher := s.keys.Begin(header)
	for i := range header.Sums {
		if from.Progress(); cipher == nil {
			header.Sums[i] = from.Sum(header.Piece(i))
			continue
		}
		_ = seal.WithStage(header, func(stage []byte) error {
			header.Sums[i] = crc32c.Update(0, cipher.Encrypt(i, stage, from.Window(header.Piece(i))))
			return nil
		})
	}
	if cipher != nil {
		s.keys.Finish(cipher)
	}
	return cipher
}

// An upload lends arena memory to the client, whose goroutines may outlast a call that failed.
type upload struct {
	mu      sync.RWMutex
	file    tier.Memory
	revoked bool
	// cipher, if there is one, encrypts what follows dataOffset as it is read.
	cipher     *seal.Cipher
	dataOffset int64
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
	if skipped := max(0, u.dataOffset-offset); u.cipher != nil && skipped < int64(n) {
		u.cipher.Repeat(p[skipped:n], offset+skipped-u.dataOffset)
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
