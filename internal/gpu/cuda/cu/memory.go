package cu

import (
	"cmp"
	"unsafe"
)

var (
	cuMemGetInfo              = required("cuMemGetInfo_v2")
	cuMemAlloc                = required("cuMemAlloc_v2")
	cuMemAllocManaged         = required("cuMemAllocManaged")
	cuMemFree                 = required("cuMemFree_v2")
	cuMemHostAlloc            = required("cuMemHostAlloc")
	cuMemFreeHost             = required("cuMemFreeHost")
	cuMemHostRegister         = required("cuMemHostRegister_v2")
	cuMemHostUnregister       = required("cuMemHostUnregister")
	cuMemHostGetDevicePointer = required("cuMemHostGetDevicePointer_v2")
	cuMemGetAddressRange      = required("cuMemGetAddressRange_v2")
	cuPointerGetAttribute     = required("cuPointerGetAttribute")
)

const (
	attachGlobal      = 1
	portableAndMapped = 1 | 2 // for allocating and for registering
	memoryTypeHost    = 1

	pointerMemoryType    = 2
	pointerIsManaged     = 8
	pointerDeviceOrdinal = 9
)

// FreeBytes returns how much device memory is not taken.
func FreeBytes() (free int64, err error) {
	var total int64
	err = cuMemGetInfo.call(uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, err
}

// Alloc allocates device memory.
func Alloc(size int64) (address uintptr, err error) {
	err = cuMemAlloc.call(uintptr(unsafe.Pointer(&address)), uintptr(size))
	return address, err
}

// AllocManaged allocates memory that migrates.
func AllocManaged(size int64) (address uintptr, err error) {
	err = cuMemAllocManaged.call(uintptr(unsafe.Pointer(&address)), uintptr(size), attachGlobal)
	return address, err
}

// Free undoes Alloc and AllocManaged.
func Free(address uintptr) error { return cuMemFree.call(address) }

// AllocPinned allocates host memory that every GPU sees at the same address.
func AllocPinned(size int64) (address uintptr, err error) {
	err = cuMemHostAlloc.call(uintptr(unsafe.Pointer(&address)), uintptr(size), portableAndMapped)
	return address, err
}

// FreePinned undoes AllocPinned.
func FreePinned(address uintptr) error { return cuMemFreeHost.call(address) }

// Register page-locks host memory for every GPU.
func Register(host uintptr, size int64) error {
	return cuMemHostRegister.call(host, uintptr(size), portableAndMapped)
}

// Unregister undoes Register.
func Unregister(host uintptr) error { return cuMemHostUnregister.call(host) }

// DeviceAddress returns where kernels see registered memory.
func DeviceAddress(host uintptr) (address uintptr, err error) {
	err = cuMemHostGetDevicePointer.call(uintptr(unsafe.Pointer(&address)), host, 0)
	return address, err
}

// A Mapping is an allocation, or one piece of an address range that is backed
// piece by piece.
type Mapping struct {
	Base, End     uintptr
	Host, Managed bool
	Ordinal       int
}

// MappingAt describes the mapping around an address, and fails if there is none.
func MappingAt(address uintptr) (Mapping, error) {
	var out struct {
		base, size                   uintptr
		memoryType, managed, ordinal int32
	}
	err := cmp.Or(
		cuMemGetAddressRange.call(uintptr(unsafe.Pointer(&out.base)), uintptr(unsafe.Pointer(&out.size)), address),
		cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&out.memoryType)), pointerMemoryType, address),
		cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&out.managed)), pointerIsManaged, address),
		cuPointerGetAttribute.call(uintptr(unsafe.Pointer(&out.ordinal)), pointerDeviceOrdinal, address),
	)
	return Mapping{
		Base: out.base, End: out.base + out.size,
		Host: out.memoryType == memoryTypeHost, Managed: out.managed != 0, Ordinal: int(out.ordinal),
	}, err
}
