package format

import (
	"encoding/hex"
	"fmt"
	"strconv"
	"strings"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const tombstoneSuffix, forPeersMark, modelMark = ".erased", ".peers", "m"

// TombstoneName returns that of an empty file or object, which says all: the time, the tenant, the stem or model, and whether it is for peers.
func TombstoneName(t proto.Tombstone) string {
	tenant, stem, suffix := "all", "all", tombstoneSuffix
	if t.OneTenant {
		tenant = hex.EncodeToString(t.Tenant[:])
	}
	if t.OneStem {
		stem = t.Stem.String()
	} else if t.OneModel {
		stem = modelMark + hex.EncodeToString(t.Model[:])
	}
	if t.ForPeers {
		suffix = forPeersMark + suffix
	}
	return fmt.Sprintf("%d-%s-%s%s", t.Time, tenant, stem, suffix)
}

// ParseTombstoneName is the inverse of TombstoneName. It accepts no other spelling.
func ParseTombstoneName(name string) (t proto.Tombstone, ok bool) {
	bare, forPeers := strings.CutSuffix(strings.TrimSuffix(name, tombstoneSuffix), forPeersMark)
	words := strings.Split(bare, "-")
	if t.ForPeers = forPeers; len(words) != 3 {
		return t, false
	}
	t.Time, _ = strconv.ParseInt(words[0], 10, 63) // The comparison tells.
	if t.OneTenant = words[1] != "all"; t.OneTenant {
		decodeHex(t.Tenant[:], words[1])
	}
	if tag, marked := strings.CutPrefix(words[2], modelMark); marked {
		t.OneModel = true
		decodeHex(t.Model[:], tag)
	} else if t.OneStem = words[2] != "all"; t.OneStem {
		decodeHex(t.Stem[:], words[2])
	}
	return t, TombstoneName(t) == name
}
