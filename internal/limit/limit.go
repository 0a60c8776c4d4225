// Package limit has the error for a limit that is reached, and the limits that package transfer shares with the C ABI.
package limit

import "errors"

// Err is the ErrLimit of every package.
var Err = errors.New("limit reached")

// A later release may raise these. Package transfer's overview states them.
const (
	// Regions bounds an agent's registered regions.
	Regions = 1 << 16
	// Requests bounds an endpoint's unfinished requests.
	Requests = 1 << 16
	// Descriptors bounds each side of a request or a list, with strided spans counted in full.
	Descriptors = 1 << 22
	// Notifications bounds the notifications that wait to be received.
	Notifications = 1 << 14
)
