package drive

import (
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
)

// Verify reads all of a part's file and checks it. If the part is coded, it passes the stored bytes to decode. It grows *buffer as needed.
// For a file that has its checksums, but needs a key that the folder lacks, the error wraps a *seal.KeyError.
func (f Folder) Verify(p proto.Part, buffer *[]byte, decode func(codec uint8, stored []byte, plainBytes int64) error) error {
	file, header, err := f.open(p, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	cipher, unopened := f.keys.Open(header)
	coded := header.Form.Codec != 0 && (cipher != nil || !header.Encrypted)
	room := min(header.PieceBytes, proto.RoundUp(header.Form.Bytes))
	if coded {
		room = proto.RoundUp(header.Form.Bytes)
	}
	if int64(len(*buffer)) < room+format.TagBytes {
		*buffer = make([]byte, room+format.TagBytes)
	}
	for piece := range header.Pieces() {
		offset, size := header.Piece(piece)
		buffers := [][]byte{(*buffer)[offset%room:][:size]}
		_, err := readPiece(sched.Real{}, file, header, piece, buffers, nil)
		if err == nil && cipher != nil {
			err = cipher.Decrypt(piece, buffers[0], buffers)
		}
		if err != nil {
			return pathError("read", f.Path(p), err)
		}
	}
	if coded {
		if err := decode(header.Form.Codec, (*buffer)[:header.Form.Bytes], header.PlainBytes); err != nil {
			return pathError("read", f.Path(p), fmt.Errorf("%w: %w", proto.ErrCorrupt, err))
		}
	}
	if unopened != nil {
		return pathError("read", f.Path(p), unopened)
	}
	return nil
}
