// Package queuehook lets tests reach what package device does not export.
package queuehook

// Call queues a Go function on a *device.Queue, and reports whether its driver
// can. Package device sets it.
var Call func(queue any, run func()) bool
