// Package queuehook lets this module reach what package device does not export.
// Package device sets the hooks, and each takes a *device.Queue.
package queuehook

// Call queues a Go function, and reports whether the driver can.
var Call func(queue any, run func()) bool

// Attach makes a run of calls cheaper, by entering the driver's context once for
// all of them. Until it has called detach, the calling goroutine holds a thread
// and keeps the device from closing, and no other may do anything with the queue
// but close it.
var Attach func(queue any) (detach func())
