package transfer

import "github.com/telpher-io/telpher/transfer/internal/fault"

// Errors wrap one of these, or a context's or the system's error, with detail.
var (
	// ErrInvalid is a caller's mistake, such as a range beyond a region's end or a damaged key. It is device.ErrInvalid.
	ErrInvalid = fault.ErrInvalid
	// ErrClosed says that the agent, endpoint, list or local region is closed. It is device.ErrClosed.
	ErrClosed = fault.ErrClosed
	// ErrStale says that a key's region is deregistered, or that a key or an address is of an agent that is no longer there.
	ErrStale = fault.ErrStale
	// ErrDenied says that a region's access or an agent's secret does not allow the operation.
	ErrDenied = fault.ErrDenied
	// ErrUnreachable says that the peer is dead, silent or cut off. The next request connects again.
	ErrUnreachable = fault.ErrUnreachable
	// ErrNoPath says why the path that was demanded cannot be used.
	ErrNoPath = fault.ErrNoPath
	// ErrLimit says that one of the package's limits, here or at the peer, is reached. It is kvcache.ErrLimit.
	ErrLimit = fault.ErrLimit
	// ErrAltered says that a get's bytes are not those that were asked for. Only [Options.CheckGets] finds that out.
	ErrAltered = fault.ErrAltered
)

// MaxNotificationBytes bounds one notification.
const MaxNotificationBytes = 64 << 10

// maxBytes bounds a region and a request, so that sums cannot overflow.
const maxBytes = 1 << 60
