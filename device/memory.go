package device

import "github.com/telpher-io/telpher/internal/gpu"

// Kind says where memory lives.
type Kind int

// The kinds of memory. On the host driver all three are ordinary memory.
const (
	Local   = Kind(gpu.Local)   // the device's own
	Managed = Kind(gpu.Managed) // migrates between device and host on use
	Pinned  = Kind(gpu.Pinned)  // page-locked host memory, which the device reaches by DMA
)

// String returns "device", "managed" or "pinned", as TELPHER_POOL spells them.
func (k Kind) String() string { return gpu.Kind(k).String() }

// Memory is a range of an allocation. It is a small comparable value; the zero
// value is no memory, and every operation refuses it.
type Memory gpu.Memory

// Alloc allocates size bytes, whose contents are undefined. An OpenCL device
// without Managed memory gives [errors.ErrUnsupported].
//
// A failure for lack of memory wraps [ErrOutOfMemory]. The host refuses more than 90% of the process's memory limit,
// and OpenCL more than the device's largest allocation, which is often a quarter of its memory.
func (d *Device) Alloc(kind Kind, size int64) (Memory, error) {
	m, err := d.inner().Alloc(gpu.Kind(kind), size)
	return Memory(m), err
}

// Register makes the caller's host memory Pinned, for every device of the
// driver, until Free. The very same range may be registered many times; ranges
// that merely overlap may not.
//
// CUDA can register a memfd or tmpfs mapping, but not a mapped ext4 file. OpenCL takes any memory, and copies
// it faster if it is whole pages.
func (d *Device) Register(b []byte) (Memory, error) {
	m, err := d.inner().Register(b)
	return Memory(m), err
}

// WrapMemory borrows memory that someone else allocated on this device, such
// as a PyTorch tensor's. Its owner must keep it until Free, which releases
// only the wrapper. On opencl the address is a cl_mem, as from [Memory.Handle].
// It must be of the device's context, which is the CL_MEM_CONTEXT of any such handle.
//
// On cuda the whole range must be mapped, and on this GPU. It may span mappings, as under PyTorch's expandable_segments.
func (d *Device) WrapMemory(address uintptr, size int64) (Memory, error) {
	m, err := d.inner().WrapMemory(address, size)
	return Memory(m), err
}

// Size returns the length in bytes.
func (m Memory) Size() int64 { return gpu.Memory(m).Size() }

// Slice returns size bytes of m from offset on.
func (m Memory) Slice(offset, size int64) (Memory, error) {
	part, err := gpu.Memory(m).Slice(offset, size)
	return Memory(part), err
}

// Bytes returns the memory itself, valid until Free, or nil if the host cannot
// touch it or it is freed.
// It cannot touch Local memory on cuda or opencl.
func (m Memory) Bytes() []byte { return gpu.Memory(m).Bytes() }

// Address returns where the device's kernels see the first byte. Local memory
// on opencl has no such place, and gets a number that is good only to compare.
func (m Memory) Address() uintptr { return gpu.Memory(m).Address() }

// Handle returns the driver's name for m's allocation, and m's offset in it: a
// cl_mem for Local memory on opencl, and otherwise an address. It is valid
// until Free.
func (m Memory) Handle() (handle uintptr, offset int64) { return gpu.Memory(m).Handle() }

// Kind says where the memory lives.
func (m Memory) Kind() Kind { return Kind(gpu.Memory(m).Kind()) }

// Device returns the device that the memory came from.
func (m Memory) Device() *Device { return (*Device)(gpu.Memory(m).Device()) }

// Free releases a whole allocation, and with it every slice. Let the work that
// uses it finish first: Free may wait for that work, and on a GPU for all other.
func (m Memory) Free() error { return gpu.Memory(m).Free() }
