package cu

import (
	"encoding/binary"
	"runtime"
	"unsafe"
)

var (
	cuIpcGetMemHandle   = required("cuIpcGetMemHandle")
	cuIpcOpenMemHandle  = required("cuIpcOpenMemHandle_v2")
	cuIpcCloseMemHandle = required("cuIpcCloseMemHandle")
)

const ipcEnablePeerAccess = 1

// An IPCHandle is a CUipcMemHandle: an allocation's name in the host's other processes.
type IPCHandle [64]byte

// ExportIPC returns the handle of the allocation that starts at base.
func ExportIPC(base uintptr) (h IPCHandle, err error) {
	err = cuIpcGetMemHandle.call(uintptr(unsafe.Pointer(&h)), base)
	return h, err
}

// Open maps the allocation. The driver takes the handle by value, which on
// arm64 means a pointer to a copy, and on amd64 the stack, beyond six registers.
func (h IPCHandle) Open() (base uintptr, err error) {
	if runtime.GOARCH == "arm64" {
		err = cuIpcOpenMemHandle.call(uintptr(unsafe.Pointer(&base)), uintptr(unsafe.Pointer(&h)), ipcEnablePeerAccess)
		return base, err
	}
	word := func(i int) uintptr { return uintptr(binary.LittleEndian.Uint64(h[8*i:])) }
	err = cuIpcOpenMemHandle.call(uintptr(unsafe.Pointer(&base)), ipcEnablePeerAccess, 0, 0, 0, 0,
		word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7))
	return base, err
}

// CloseIPC undoes Open.
func CloseIPC(base uintptr) error { return cuIpcCloseMemHandle.call(base) }
