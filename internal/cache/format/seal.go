package format

import "encoding/hex"

// TagBytes is the length of AES-GCM's tag.
const TagBytes = 16

// aes256GCM is the only cipher so far.
const aes256GCM = 1

// Offsets of the envelope's fields, which change when a file gets another key. Nothing else in a file does.
const (
	atKeyID     = 424
	atSalt      = 432
	atDataKey   = 456
	envelopeEnd = 504
)

// A KeyID names a key without giving it away. The zero KeyID stands for no encryption.
type KeyID [atSalt - atKeyID]byte

func (id KeyID) String() string {
	if id == (KeyID{}) {
		return "none"
	}
	return hex.EncodeToString(id[:])
}

// An Envelope has the key of one file's data, encrypted under a key of the user's. Package seal makes and opens them.
type Envelope struct {
	KeyID   KeyID
	Salt    [atDataKey - atSalt]byte
	DataKey [envelopeEnd - atDataKey]byte
}

// Authenticated returns the bytes that the envelope vouches for: the header, with zeros for its checksum and the envelope.
func (h *Header) Authenticated() []byte {
	b := h.Encode()
	clear(b[atHeaderSum:atNamespace])
	clear(b[atKeyID:envelopeEnd])
	return b
}

// Tag returns the place of piece i's tag.
func (h *Header) Tag(i int) []byte { return h.Tags[i*TagBytes:][:TagBytes] }

// Lay chooses the pieces of a file that is to be written, and makes room for their checksums and tags.
//
// Tags take room, so a long encrypted part gets longer pieces. Then its file is no longer than FileBytes says, with a key or without.
func (h *Header) Lay(encrypted bool) {
	h.Encrypted, h.Format1, h.PieceBytes = false, h.Format1 && !encrypted, PieceBytes
	room := h.DataOffset()
	for h.Encrypted = encrypted; h.DataOffset() > room; {
		h.PieceBytes *= 2
	}
	if h.Sums = make([]uint32, h.Pieces()); encrypted {
		h.Tags = make([]byte, TagBytes*h.Pieces())
	}
}

func (h *Header) tagsOffset() int { return atSums + 4*int(h.mostPieces()) }

func (h *Header) encodeSeal(b []byte) {
	b[atCipher] = aes256GCM
	copy(b[atKeyID:], h.Envelope.KeyID[:])
	copy(b[atSalt:], h.Envelope.Salt[:])
	copy(b[atDataKey:], h.Envelope.DataKey[:])
	copy(b[h.tagsOffset():], h.Tags)
}

func (h *Header) decodeSeal(b []byte) error {
	copy(h.Envelope.KeyID[:], b[atKeyID:])
	copy(h.Envelope.Salt[:], b[atSalt:])
	copy(h.Envelope.DataKey[:], b[atDataKey:])
	h.Tags = append(h.Tags, b[h.tagsOffset():][:TagBytes*h.Pieces()]...)
	if b[atCipher] != aes256GCM || h.Envelope.KeyID == (KeyID{}) {
		return corruptf("cipher %d with key %v", b[atCipher], h.Envelope.KeyID)
	}
	return nil
}

const markSuffix = ".key"

// KeyMarkName returns the name of the empty file which says that a directory may have parts under a key.
func KeyMarkName(id KeyID) string { return id.String() + markSuffix }

// ParseKeyMarkName is the inverse of KeyMarkName. It accepts no other spelling.
func ParseKeyMarkName(name string) (id KeyID, ok bool) {
	decodeHex(id[:], name[:max(0, len(name)-len(markSuffix))])
	return id, KeyMarkName(id) == name
}
