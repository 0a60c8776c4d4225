// Package device is Telpher's one seam to hardware: devices, memory, queues, events and kernels, alike on every
// driver. Vendor libraries are opened at run time, so one binary serves machines with and without a GPU.
//
// Everything here is safe for concurrent use.
//
// # Drivers
//
//   - cuda needs libcuda.so.1 of CUDA 11 or later and a Pascal or later GPU, but no toolkit. Before CUDA 12.8 a batch
//     of copies is one call each, and before 12.4 a launch's arguments are not checked against the kernel.
//   - opencl needs libOpenCL.so.1 of version 2.0 or later, and a driver of OpenCL 1.2 or later.
//   - host needs nothing. Each number is an independent device, a queue is a goroutine, copies use all cores, and
//     kernels are Go functions.
//
// # Beside PyTorch
//
// The cuda driver uses the primary context, so PyTorch's pointers and streams are valid as they are: see
// [Device.WrapMemory] and [Device.WrapQueue]. Each call leaves its thread's current context as it found it, and does
// not break a CUDA graph that is being captured on another stream.
//
// # OpenCL
//
// "opencl:N" counts the devices of all platforms, GPUs first. Each has its own context, which stays until the process
// ends, so a copy between two of them goes through host memory. A busy queue holds a thread, events are timed by the
// host's clock, and [QueueOptions.HighPriority] has no effect. Small pages of a KV cache move well below the link's
// rate, since each is a copy of its own.
//
// A block is a work group. One local pointer parameter of a kernel gets [Grid.SharedBytes], and takes no argument.
// A failed build's error holds the log. NVIDIA's compiler fails on a source in which a kernel has no parameter at all.
//
// A kernel gets the memory itself if that is the device's Managed memory, or its Local memory at a multiple of
// CL_DEVICE_MEM_BASE_ADDR_ALIGN (and not a wrapped sub-buffer past its start). Of any other slice it gets a copy, which is
// copied back whole unless the parameter is const. Keep such slices short, and let nothing else write to them during the
// launch. If one overlaps another argument in part, the launch is refused unless both parameters are const.
//
// OpenCL leaves two things to the driver: writing through arguments that overlap in part, and using a cl_mem on one
// queue while a kernel on another has a slice of it, as blocks of one pool may.
//
// A driver that contains LLVM takes over the signal handlers. Telpher puts them back, except that of SIGFPE.
package device
