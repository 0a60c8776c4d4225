package transfer

import (
	"cmp"
	"crypto/rand"
	"log/slog"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/logging"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	defaultStreams = 8
	// A stream waits for the GPU for longer than it works, and takes no core meanwhile.
	defaultGPUStreams = 24
	maxStreams        = 64
	defaultTimeout    = 30 * time.Second
	defaultSilence    = 10 * time.Second
	maxNameBytes      = 255
)

// A Transport is a path from another package, such as transfer/ucx.
type Transport = transport.Plugin

// Options configure an [Agent]. The zero value listens on a free port of the loopback interface, under TLS.
type Options struct {
	// Name is what peers see as the sender of this agent's notifications. The default is random.
	Name string
	// Listen is the host and port to listen on, such as ":7400" for every interface. The default is "127.0.0.1:0".
	Listen string
	// Advertise is the host, or host and port, in the agent's address. The default is what it
	// listens on, or the machine's name if that is every interface.
	Advertise string
	// Secret, of at least 16 bytes, replaces the agent's random key and secret with ones derived from it. Its address
	// then survives a restart, and [AddressFor] computes it. Agents that share a Secret can pose as each other.
	// Whoever can connect can test guesses of it, so make it long and random.
	Secret string
	// Cleartext sends data over TCP without TLS to and from peers that have chosen it too. They still have to authenticate.
	Cleartext bool
	// CheckGets has each get in cleartext carry checksums, and fail with [ErrAltered] if they do not match. Its source must not
	// change meanwhile. Two agents of which only one has chosen it stay under TLS.
	CheckGets bool
	// TrustOtherUsers lets other users' processes on this host map the regions whose mapping gives more than their bytes and access:
	// those on a GPU, and write-only ones. Without it they take the next path.
	TrustOtherUsers bool
	// Streams is how many TCP streams an endpoint spreads its data over, up to 64. The default is 8, and 24 for a GPU's memory.
	Streams int
	// Transports are tried after the paths within a host, and before TCP.
	Transports []Transport
	// Timeout is the deadline of each call and request whose context has none. The default is 30 seconds.
	Timeout time.Duration
	// Silence is how long a peer may show no sign of life before it counts as lost. The default is 10 seconds.
	Silence time.Duration
	// Logger replaces the default, which writes to standard error at the level of TELPHER_LOG, or warnings if that is not set.
	Logger *slog.Logger
}

func (o *Options) complete() (err error) {
	o.Name = cmp.Or(o.Name, "agent-"+rand.Text()[:8])
	o.Listen = cmp.Or(o.Listen, "127.0.0.1:0")
	o.Timeout = cmp.Or(o.Timeout, defaultTimeout)
	o.Silence = cmp.Or(o.Silence, defaultSilence)
	switch {
	case len(o.Name) > maxNameBytes || fault.Printable(o.Name) != o.Name:
		return fault.Invalidf("the name %q: want at most %d bytes of printable text", o.Name, maxNameBytes)
	case strings.Contains(o.Listen+o.Advertise, addressScheme):
		// Not quoted, since it may hold a secret.
		return fault.Invalidf("an agent listens on, and advertises, a host and a port, not a whole %s address", addressScheme)
	case o.Streams < 0 || o.Streams > maxStreams:
		return fault.Invalidf("%d streams: want 1 to %d", o.Streams, maxStreams)
	case o.Timeout < 0 || o.Silence < 0:
		return fault.Invalidf("a Timeout of %v and a Silence of %v: neither may be negative", o.Timeout, o.Silence)
	case o.Secret != "":
		if err := checkSecret(o.Secret); err != nil {
			return err
		}
	}
	if o.Logger == nil {
		if o.Logger, err = logging.FromEnv(slog.LevelWarn); err != nil {
			return fault.Invalidf("%v", err)
		}
	}
	return nil
}
