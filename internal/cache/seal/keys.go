// Package seal encrypts stored parts with AES-256-GCM, and reads the file that has the user's keys.
//
// Each file has a random key of its own, which encrypts it piece by piece. The header's envelope holds that
// key under one of the user's, and vouches for the rest of the header. docs/reference/formats.md has the details.
package seal

import (
	"bytes"
	"crypto/hkdf"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	keyBytes     = 32
	maxKeys      = 256
	maxFileBytes = 64 << 10
	// pipeTimeout is how long a program may take to write the keys into a pipe.
	pipeTimeout = 30 * time.Second
	howToMake   = "make one with `openssl rand -hex 32`"
)

// Keys are those of a key file. The first encrypts, and any decrypts. A nil *Keys is a file with only the line "none".
type Keys struct {
	path string
	ids  []format.KeyID
	// secrets is behind a function, so that printing Keys shows none.
	secrets func(format.KeyID) []byte
}

// Load reads a key file. For no path it returns nil. An error never quotes the file's content.
func Load(path string) (*Keys, error) {
	if path == "" {
		return nil, nil
	}
	content, err := readPrivate(path)
	var keys *Keys
	if err == nil {
		keys, err = parse(content)
	}
	if err != nil {
		return nil, proto.Invalidf("key file %s: %v", path, err)
	}
	keys.path = path
	return keys, nil
}

func readPrivate(path string) ([]byte, error) {
	// Otherwise a named pipe that nobody writes to would block for ever.
	file, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	defer file.Close()
	if info, err := file.Stat(); err != nil {
		return nil, err
	} else if info.Mode().IsRegular() && info.Mode()&0o002 != 0 {
		return nil, errors.New("every user can write to it: chmod 600 it")
	}
	_ = file.SetReadDeadline(time.Now().Add(pipeTimeout)) // A regular file takes none.
	content, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("it has over %d bytes", maxFileBytes)
	}
	return content, err
}

func parse(content []byte) (*Keys, error) {
	secrets := map[format.KeyID][]byte{}
	keys := &Keys{secrets: func(id format.KeyID) []byte { return secrets[id] }}
	add := func(secret []byte) {
		var id format.KeyID
		if secret != nil {
			id = format.KeyID(derive(secret, nil, "telpher key id"))
		}
		if !slices.Contains(keys.ids, id) {
			keys.ids, secrets[id] = append(keys.ids, id), secret
		}
	}
	switch {
	case len(content) == keyBytes && !utf8.Valid(content):
		add(content)
		return keys, nil
	case bytes.HasPrefix(content, []byte{0xff, 0xfe}) || bytes.HasPrefix(content, []byte{0xfe, 0xff}):
		return nil, errors.New("it is in UTF-16: save it as UTF-8")
	}
	text := strings.NewReplacer("\uFEFF", "", "\r\n", "\n", "\r", "\n").Replace(string(content))
	for i, line := range strings.Split(text, "\n") {
		line, _, _ = strings.Cut(line, "#")
		if line = strings.TrimSpace(line); strings.EqualFold(line, format.KeyID{}.String()) {
			add(nil)
		} else if secret := decodeKey(line); secret != nil {
			add(secret)
		} else if line != "" {
			return nil, fmt.Errorf("line %d is not 32 bytes as 64 hexadecimal digits or in base64: %s", i+1, howToMake)
		}
	}
	if len(keys.ids) > maxKeys {
		return nil, fmt.Errorf("it has %d keys, and the limit is %d", len(keys.ids), maxKeys)
	} else if !slices.ContainsFunc(keys.ids, func(id format.KeyID) bool { return secrets[id] != nil }) {
		return nil, errors.New("it has no key: " + howToMake)
	}
	return keys, nil
}

func decodeKey(text string) []byte {
	for _, decode := range []func(string) ([]byte, error){hex.DecodeString, base64.StdEncoding.DecodeString, base64.URLEncoding.DecodeString} {
		if secret, err := decode(text); err == nil && len(secret) == keyBytes {
			return secret
		}
	}
	return nil
}

func derive(secret, salt []byte, purpose string) []byte {
	return must(hkdf.Key(sha256.New, secret, salt, purpose, keyBytes))
}

// must is for calls that fail only on lengths, which are constants here.
func must[T any](value T, err error) T {
	if err != nil {
		panic("telpher: " + err.Error())
	}
	return value
}

// IDs returns the keys' names, in the file's order.
func (k *Keys) IDs() []format.KeyID {
	if k == nil {
		return []format.KeyID{{}}
	}
	return k.ids
}

// Current returns the key that new files get.
func (k *Keys) Current() format.KeyID { return k.IDs()[0] }

// Encrypts reports whether new files are encrypted.
func (k *Keys) Encrypts() bool { return k.Current() != format.KeyID{} }

// Check returns a *KeyError unless the files of this key can be read.
func (k *Keys) Check(id format.KeyID) error {
	if slices.Contains(k.IDs(), id) {
		return nil
	}
	return &KeyError{Needed: id, keys: k}
}

// A KeyError says that a part needs another key. Like a part of a newer format, it counts as proto.ErrCorrupt and is not.
type KeyError struct {
	Needed format.KeyID
	keys   *Keys
}

func (e *KeyError) Error() string {
	switch {
	case e.keys == nil && e.Needed == format.KeyID{}:
		return "not encrypted"
	case e.keys == nil:
		return fmt.Sprintf("encrypted with key %v, and no key file is given", e.Needed)
	case e.Needed == format.KeyID{}:
		return fmt.Sprintf("not encrypted, and key file %s lacks the line \"none\", which allows reading that", e.keys.path)
	}
	return fmt.Sprintf("encrypted with key %v, which is not among the keys %v of %s", e.Needed, e.keys.ids, e.keys.path)
}

// Is implements errors.Is.
func (*KeyError) Is(target error) bool { return target == proto.ErrCorrupt }

// NeedsKey reports whether err wraps a *KeyError.
func NeedsKey(err error) bool { return errors.As(err, new(*KeyError)) }
