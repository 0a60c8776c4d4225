// Package memoryhook gives Telpher's own packages what device.Memory does not
// export. Package device sets the functions.
package memoryhook

// Hold keeps a device.Memory allocated, so that the CPU can touch its bytes: Free
// and its device's Close wait for release. It fails if either has begun.
var Hold func(memory any) (release func(), err error)

// Whole reports whether a device.Memory is all of its allocation, as Free demands.
var Whole func(memory any) bool
