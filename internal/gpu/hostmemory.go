package gpu

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// HostRegion describes memory that the device sees where the host does.
func HostRegion(kind Kind, b []byte) Region {
	return Region{Kind: kind, Address: uintptr(unsafe.Pointer(&b[0])), Bytes: b}
}

// BytesAt views memory that lies outside the Go heap.
func BytesAt(address uintptr, size int64) []byte {
	return unsafe.Slice((*byte)(unsafe.Add(nil, address)), size)
}

// Mapped reports whether this process has all of a range. It asks by msync,
// which when asynchronous does nothing but fail on a hole.
func Mapped(address uintptr, size int64) bool {
	intoPage := address % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MSYNC, address-intoPage, uintptr(size)+intoPage, unix.MS_ASYNC)
	return errno == 0
}
