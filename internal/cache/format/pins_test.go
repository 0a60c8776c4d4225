package format

import (
	"encoding/hex"
	"slices"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

func TestPinsAreAsDocumentedAndChecked(t *testing.T) {
	pins := []Pin{{Shelf: sample.Part.Shelf, Key: sample.Part.Key, Until: 1 << 32}}
	b := EncodePins(pins)
	wanted := "54454c5048504e0a" + "01000000" + "5e000000" + "00000000" + namespaceHex + "0c08" + "dd" + strings.Repeat("00", 14) + "de" + keyHex + "0000000001000000"
	testutil.WantBytes(t, b, reseal(testutil.Must(hex.DecodeString(wanted))(t)))
	testutil.Equal(t, "they read back", slices.Equal(testutil.Must(DecodePins(b))(t), pins), true)
	for i := range b {
		flipped := slices.Clone(b)
		flipped[i]++
		testutil.WantError(t, testutil.ErrOf(DecodePins(flipped)), proto.ErrCorrupt)
		testutil.WantError(t, testutil.ErrOf(DecodePins(b[:i])), proto.ErrCorrupt)
	}
}
