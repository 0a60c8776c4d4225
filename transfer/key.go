package transfer

import (
	"encoding/binary"
	"fmt"

	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// Access is what peers may do with a region. An agent's own requests can use any of its regions as their local side.
type Access uint8

// The kinds of access. Atomic operations need ReadWrite.
const (
	LocalOnly Access = 0
	ReadOnly  Access = 1
	WriteOnly Access = 2
	ReadWrite Access = ReadOnly | WriteOnly
)

func (a Access) String() string {
	if a > ReadWrite {
		return fmt.Sprintf("Access(%d)", uint8(a))
	}
	return [...]string{"local-only", "read-only", "write-only", "read-write"}[a]
}

// An incarnation tells one run of an agent from every other.
type incarnation = [16]byte

// A Key names a region, for its own agent and for peers. It is a small comparable value. It holds no address and
// no secret, and is stale for ever once its region is deregistered or its agent has ended.
type Key struct {
	agent  incarnation
	region memory.Description
}

const descriptionBytes = 18

var keyForm = sealedForm{"key", 1, len(incarnation{}) + descriptionBytes}

// ParseKey reads what [Key.String] wrote. White space around it is ignored.
func ParseKey(text string) (key Key, err error) {
	sealed, err := keyForm.decode(trimText(text))
	if err == nil {
		err = key.UnmarshalBinary(sealed)
	}
	return key, err
}

// Size returns the length of the region in bytes.
func (k Key) Size() int64 { return k.region.Size }

// Access returns what peers may do with the region.
func (k Key) Access() Access { return Access(k.region.Access) }

// Span returns size bytes of the region from offset on. The range is checked when it is used.
func (k Key) Span(offset, size int64) Span { return Span{Key: k, Offset: offset, Size: size} }

// String returns the key as text that is safe in a URL.
func (k Key) String() string { return textCoding.EncodeToString(k.sealed()) }

// MarshalText is String.
func (k Key) MarshalText() ([]byte, error) { return []byte(k.String()), nil }

// UnmarshalText is [ParseKey].
func (k *Key) UnmarshalText(text []byte) (err error) {
	*k, err = ParseKey(string(text))
	return err
}

// MarshalBinary returns the key with a version and a checksum.
func (k Key) MarshalBinary() ([]byte, error) { return k.sealed(), nil }

func (k Key) sealed() []byte { return keyForm.seal(appendDescription(k.agent[:], k.region)) }

// UnmarshalBinary refuses a key that is cut, altered or of another version.
func (k *Key) UnmarshalBinary(data []byte) error {
	body, err := keyForm.open(data)
	if err != nil {
		return err
	}
	region, _, err := cutDescription(body[len(k.agent):])
	if err == nil {
		*k = Key{incarnation(body), region}
	}
	return err
}

func appendDescription(b []byte, d memory.Description) []byte {
	b = binary.LittleEndian.AppendUint64(b, d.ID)
	b = binary.LittleEndian.AppendUint64(b, uint64(d.Size))
	return append(b, byte(d.Kind), byte(d.Access))
}

func cutDescription(b []byte) (d memory.Description, rest []byte, err error) {
	if len(b) < descriptionBytes {
		return d, nil, fault.Invalidf("a region's description of %d bytes", len(b))
	}
	d = memory.Description{
		ID: binary.LittleEndian.Uint64(b), Size: int64(binary.LittleEndian.Uint64(b[8:])), Kind: memory.Kind(b[16]), Access: memory.Access(b[17]),
	}
	if d.Size < 0 || d.Size > maxBytes || d.Kind > memory.File || Access(d.Access) > ReadWrite {
		return d, nil, fault.Invalidf("the key is of no possible region: %d bytes, %s, %s", d.Size, d.Kind, Access(d.Access))
	}
	return d, b[descriptionBytes:], nil
}
