package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/binary"
	"fmt"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/crc32c"
)

const nonceBytes = 12

// A Cipher encrypts or decrypts the pieces of one file. Different pieces may be worked on at once.
type Cipher struct {
	header  *format.Header
	dataKey []byte
	block   cipher.Block
	gcm     cipher.AEAD
}

func newCipher(header *format.Header, dataKey []byte) *Cipher {
	block := must(aes.NewCipher(dataKey))
	return &Cipher{header: header, dataKey: dataKey, block: block, gcm: must(cipher.NewGCM(block))}
}

// Begin lays out the header of a file that is to be written, and returns its cipher, or nil if it is not to be encrypted.
// Each attempt needs its own. Once the header has all checksums and tags, Finish completes it.
func (k *Keys) Begin(header *format.Header) *Cipher {
	if header.Lay(k.Encrypts()); !k.Encrypts() {
		return nil
	}
	dataKey := make([]byte, keyBytes)
	_, _ = rand.Read(dataKey) // It never fails.
	return newCipher(header, dataKey)
}

// Finish gives a cipher's header an envelope under the current key, which has to be one that encrypts.
func (k *Keys) Finish(c *Cipher) {
	envelope := &c.header.Envelope
	envelope.KeyID = k.Current()
	_, _ = rand.Read(envelope.Salt[:]) // It never fails.
	k.wrapper(envelope).Seal(envelope.DataKey[:0], make([]byte, nonceBytes), c.dataKey, c.header.Authenticated())
}

// wrapper has a key for this envelope alone, so that there is no limit to the files under one key of the user's.
func (k *Keys) wrapper(envelope *format.Envelope) cipher.AEAD {
	return must(cipher.NewGCM(must(aes.NewCipher(derive(k.secrets(envelope.KeyID), envelope.Salt[:], "telpher envelope")))))
}

// Open authenticates a header, and returns its file's cipher, or nil if that is not encrypted and the keys allow it.
// Every error wraps proto.ErrCorrupt.
func (k *Keys) Open(header *format.Header) (*Cipher, error) {
	if err := k.Check(header.Envelope.KeyID); err != nil || !header.Encrypted {
		return nil, err
	}
	dataKey, err := k.wrapper(&header.Envelope).Open(nil, make([]byte, nonceBytes), header.Envelope.DataKey[:], header.Authenticated())
	if err != nil {
		return nil, fmt.Errorf("%w: the header has been altered", proto.ErrCorrupt)
	}
	return newCipher(header, dataKey), nil
}

func nonce(piece int) []byte {
	return binary.LittleEndian.AppendUint64(make([]byte, 0, aes.BlockSize), uint64(piece))[:nonceBytes]
}

// Encrypt writes a piece to the start of stage, and its tag into the header. The stage needs room for the tag too.
func (c *Cipher) Encrypt(piece int, stage []byte, plain [][]byte) (encrypted []byte) {
	whole := plain[0]
	if len(plain) > 1 {
		whole = Gather(stage, plain)
	}
	sealed := c.gcm.Seal(stage[:0], nonce(piece), whole, nil)
	copy(c.header.Tag(piece), sealed[len(whole):])
	return sealed[:len(whole)]
}

// Decrypt checks a piece and fills plain with it. It overwrites the piece, and needs room for a tag in its capacity.
func (c *Cipher) Decrypt(piece int, encrypted []byte, plain [][]byte) error {
	// Decrypting within the CPU's cache and then copying past it is faster, and halves what goes to and from memory.
	into, staged := plain[0], len(plain) > 1 || crc32c.Wide() && &plain[0][0] != &encrypted[0]
	if staged {
		into = encrypted
	}
	opened, err := c.gcm.Open(into[:0], nonce(piece), append(encrypted, c.header.Tag(piece)...), nil)
	if err != nil {
		return fmt.Errorf("%w: piece %d of %d fails its authentication", proto.ErrCorrupt, piece+1, c.header.Pieces())
	}
	for i := 0; staged && i < len(plain); i++ {
		size := min(len(plain[i]), len(opened))
		crc32c.Copy(0, plain[i], opened[:size])
		opened = opened[size:]
	}
	return nil
}

// Repeat turns any range of the plain data into what Encrypt has made of it, in place. That suits an upload, which has to send
// the tags first, and may go back. GCM encrypts in counter mode, from block 2 of each nonce on.
func (c *Cipher) Repeat(b []byte, offset int64) {
	for len(b) > 0 {
		piece, at := offset/c.header.PieceBytes, offset%c.header.PieceBytes
		stream := cipher.NewCTR(c.block, binary.BigEndian.AppendUint32(nonce(int(piece)), uint32(2+at/aes.BlockSize)))
		skipped := make([]byte, at%aes.BlockSize)
		stream.XORKeyStream(skipped, skipped)
		size := min(int64(len(b)), c.header.PieceBytes-at)
		stream.XORKeyStream(b[:size], b[:size])
		b, offset = b[size:], offset+size
	}
}

// Gather copies buffers, end to end, to the start of stage.
func Gather(stage []byte, buffers [][]byte) []byte {
	stage = stage[:0]
	for _, b := range buffers {
		stage = append(stage, b...)
	}
	return stage
}
