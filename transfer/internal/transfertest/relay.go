package transfertest

import (
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// HostPort returns where an address leads.
func HostPort(a transfer.Address) string { return strings.TrimPrefix(a.String(), "telpher://") }

// A Relay passes TCP connections on to an agent.
type Relay struct {
	*testutil.Relay
	// Address is the agent's, by way of the relay.
	Address transfer.Address
}

// NewRelay starts a relay, which lasts until the test ends.
func NewRelay(t testing.TB, to transfer.Address) Relay {
	relay, text := testutil.NewRelay(t, HostPort(to)), string(testutil.Must(to.MarshalText())(t))
	return Relay{relay, testutil.Must(transfer.ParseAddress(strings.Replace(text, HostPort(to), relay.Address, 1)))(t)}
}

// Saw reports whether the bytes were heard in either direction.
func (r Relay) Saw(data []byte) bool { return r.Up.Heard(data) || r.Down.Heard(data) }
