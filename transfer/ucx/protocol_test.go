package ucx

import (
	"context"
	"encoding/binary"
	"fmt"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func TestTicketsAndQuestionsAreAsDocumented(t *testing.T) {
	header := ticketHeader{Address: 0x7f0102030400, Size: 4096, Type: 1}
	lines := []string{fmt.Sprintf("ticket %x", testutil.Must(binary.Append(nil, binary.LittleEndian, header))(t))}
	n := node{env: transport.Env{Ask: func(_ context.Context, _ transport.Peer, path string, question []byte) ([]byte, error) {
		return fmt.Appendf(nil, "%s %x", path, question), nil
	}}}
	for name, kind := range map[string]byte{"open": askOpen, "ready": askReady, "in-use": askInUse} {
		lines = append(lines, fmt.Sprintf("%s %s", name, testutil.Must(n.ask(t.Context(), nil, kind, 0x0102))(t)))
	}
	testutil.Pinned(t, "wire/ucx.txt", lines)
}
