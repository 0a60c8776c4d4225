//go:build race

package ucx

import (
	"os"
	"sync"
	"syscall"
)

// The race detector cannot see UCX's I/O. An empty read and write order a pack's copies as a socket's would.

var nowhere = sync.OnceValue(func() int {
	fd, _ := syscall.Open(os.DevNull, syscall.O_RDWR|syscall.O_CLOEXEC, 0) // Without it, there are only false reports.
	return fd
})

func afterReceiving() { _, _ = syscall.Read(nowhere(), nil) }
func beforeSending()  { _, _ = syscall.Write(nowhere(), nil) }
