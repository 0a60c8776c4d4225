package device

import (
	"errors"
	"fmt"
	"slices"

	"github.com/telpher-io/telpher/device/internal/opencl"
)

type openclDevice struct{ context *opencl.Context }

func openclInfo(ordinal int, d *opencl.Device) Info {
	return Info{
		Name: fmt.Sprintf("opencl:%d", ordinal), Driver: "opencl", Model: d.Model, NUMANode: -1,
		MemoryBytes: d.MemoryBytes, Processors: d.Processors, SharedBytes: d.SharedBytes,
	}
}

func listOpenCL() (infos []Info, err error) {
	devices, err := opencl.Devices()
	for ordinal, d := range devices {
		infos = append(infos, openclInfo(ordinal, d))
	}
	return infos, err
}

// worseThanHost reports an OpenCL device that is no GPU: it only adds copies.
func worseThanHost(info Info) bool {
	if info.Driver != "opencl" {
		return false
	}
	infos, _ := listOpenCL()
	devices, _ := opencl.Devices()
	return !devices[slices.Index(infos, info)].GPU
}

func openOpenCL(ordinal int) (nativeDevice, Info, error) {
	devices, err := opencl.Devices()
	if err != nil {
		return nil, Info{}, err
	}
	if ordinal >= len(devices) {
		return nil, Info{}, fmt.Errorf("OpenCL devices visible to this process: %d", len(devices))
	}
	context, err := devices[ordinal].Context()
	if err != nil {
		return nil, Info{}, err
	}
	return openclDevice{context}, openclInfo(ordinal, devices[ordinal]), nil
}

// openclError gives a driver's error our sentinel.
func openclError(err error) error {
	switch status, _ := errors.AsType[opencl.Status](err); status {
	case opencl.ErrAllocationFailure, opencl.ErrOutOfHostMemory:
		return fmt.Errorf("%w: %w", ErrOutOfMemory, err)
	case opencl.ErrBuildFailure, opencl.ErrInvalidKernelName:
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return err
}

func (openclDevice) freeBytes() (int64, error) {
	return 0, fmt.Errorf("OpenCL cannot tell how much memory is free: %w", errors.ErrUnsupported)
}

func (openclDevice) close() error { return nil }
