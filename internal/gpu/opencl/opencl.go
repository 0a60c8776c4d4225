// Package opencl is the driver for the devices of every OpenCL platform.
package opencl

import (
	"errors"
	"fmt"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/opencl/cl"
)

// Driver offers the devices of all platforms, GPUs first.
var Driver = gpu.Driver{
	Name: "opencl", List: listOpenCL, Open: openOpenCL, WorseThanHost: isNoGPU,
	Can: gpu.Capabilities{SkipsAfterFailure: true},
}

type openclDevice struct{ context *cl.Context }

func openclInfo(ordinal int, d *cl.Device) gpu.Info {
	return gpu.Info{
		Name: fmt.Sprintf("opencl:%d", ordinal), Driver: "opencl", Model: d.Model, NUMANode: -1,
		MemoryBytes: d.MemoryBytes, Processors: d.Processors, SharedBytes: d.SharedBytes,
	}
}

func listOpenCL() (infos []gpu.Info, err error) {
	devices, err := cl.Devices()
	for ordinal, d := range devices {
		infos = append(infos, openclInfo(ordinal, d))
	}
	return infos, err
}

func isNoGPU(ordinal int) bool {
	devices, _ := cl.Devices()
	return !devices[ordinal].GPU
}

func openOpenCL(ordinal int) (gpu.NativeDevice, gpu.Info, error) {
	devices, err := cl.Devices()
	if err != nil {
		return nil, gpu.Info{}, err
	}
	if ordinal >= len(devices) {
		return nil, gpu.Info{}, fmt.Errorf("OpenCL devices visible to this process: %d", len(devices))
	}
	context, err := devices[ordinal].Context()
	if err != nil {
		return nil, gpu.Info{}, err
	}
	return openclDevice{context}, openclInfo(ordinal, devices[ordinal]), nil
}

// openclError gives a driver's error our sentinel.
func openclError(err error) error {
	switch status, _ := errors.AsType[cl.Status](err); status {
	case cl.ErrAllocationFailure, cl.ErrOutOfHostMemory:
		return fmt.Errorf("%w: %w", gpu.ErrOutOfMemory, err)
	case cl.ErrBuildFailure, cl.ErrInvalidKernelName:
		return fmt.Errorf("%w: %w", gpu.ErrInvalid, err)
	}
	return err
}

func (openclDevice) FreeBytes() (int64, error) {
	return 0, fmt.Errorf("OpenCL cannot tell how much memory is free: %w", errors.ErrUnsupported)
}

func (openclDevice) Close() error { return nil }
