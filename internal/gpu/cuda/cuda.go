// Package cuda is the driver for NVIDIA GPUs.
package cuda

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/gpu/cuda/cu"
)

// Driver offers the GPUs that are visible to this process.
var Driver = gpu.Driver{
	Name: "cuda", List: listCUDA, Open: openCUDA,
	Can: gpu.Capabilities{Pointers: true, PTXKernels: true, CUDAInterop: true},
}

// Nothing else would notice if one of the optional interfaces were lost.
var (
	_ gpu.SharingDevice       = (*cudaDevice)(nil)
	_ gpu.SinglyCopyingDevice = (*cudaDevice)(nil)
	_ gpu.AttachingQueue      = (*cudaQueue)(nil)
)

type cudaDevice struct {
	context *cu.Context
	watcher *watcher
	spare   spareEvents
	visits  sync.WaitGroup // of attached queues
}

func listCUDA() ([]gpu.Info, error) {
	if err := cu.Load(); err != nil {
		return nil, err
	}
	count, err := cu.Count()
	if err != nil {
		return nil, err
	}
	devices := make([]gpu.Info, count)
	for ordinal := range devices {
		p, err := cu.Describe(ordinal)
		if err != nil {
			return nil, err
		}
		devices[ordinal] = gpu.Info{
			Name: fmt.Sprintf("cuda:%d", ordinal), Driver: "cuda", Model: p.Model, NUMANode: numaNode(p.PCIAddress),
			MemoryBytes: p.MemoryBytes, Processors: int(p.Multiprocessors), SharedBytes: int(p.SharedBytes),
		}
	}
	return devices, nil
}

func numaNode(pciAddress string) int {
	text, _ := os.ReadFile(filepath.Join("/sys/bus/pci/devices", strings.ToLower(pciAddress), "numa_node"))
	if node, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil {
		return node
	}
	return -1
}

func openCUDA(ordinal int) (gpu.NativeDevice, gpu.Info, error) {
	devices, err := listCUDA()
	if err != nil {
		return nil, gpu.Info{}, err
	}
	if ordinal >= len(devices) {
		return nil, gpu.Info{}, fmt.Errorf("GPUs visible to this process: %d", len(devices))
	}
	context, err := cu.Retain(ordinal)
	if err != nil {
		return nil, gpu.Info{}, err
	}
	return &cudaDevice{context: context, watcher: &watcher{}}, devices[ordinal], nil
}

// do runs call in the device's context.
func (d *cudaDevice) do(call func() error) error { return cudaError(d.context.Do(call)) }

// cudaError gives the driver's error our sentinel.
func cudaError(err error) error {
	if err == nil {
		return nil
	}
	switch result, _ := errors.AsType[cu.Result](err); result {
	case cu.ErrOutOfMemory:
		return fmt.Errorf("%w: %w", gpu.ErrOutOfMemory, err)
	case cu.ErrInvalidValue, cu.ErrInvalidImage, cu.ErrInvalidPTX, cu.ErrNotFound, cu.ErrAlreadyRegistered:
		return fmt.Errorf("%w: %w", gpu.ErrInvalid, err)
	}
	return err
}

func (d *cudaDevice) FreeBytes() (free int64, err error) {
	err = d.do(func() (err error) {
		free, err = cu.FreeBytes()
		return err
	})
	return free, err
}

func (d *cudaDevice) Close() error {
	d.watcher.polling.Wait()
	d.visits.Wait()
	return errors.Join(d.do(d.spare.destroy), d.context.Release())
}
