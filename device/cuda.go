package device

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"

	"github.com/telpher-io/telpher/device/internal/cuda"
)

type cudaDevice struct {
	context *cuda.Context
	watcher *watcher
	spare   spareEvents
	visits  sync.WaitGroup // of attached queues
}

func listCUDA() ([]Info, error) {
	if err := cuda.Load(); err != nil {
		return nil, err
	}
	count, err := cuda.Count()
	if err != nil {
		return nil, err
	}
	devices := make([]Info, count)
	for ordinal := range devices {
		p, err := cuda.Describe(ordinal)
		if err != nil {
			return nil, err
		}
		devices[ordinal] = Info{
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

func openCUDA(ordinal int) (nativeDevice, Info, error) {
	devices, err := listCUDA()
	if err != nil {
		return nil, Info{}, err
	}
	if ordinal >= len(devices) {
		return nil, Info{}, fmt.Errorf("GPUs visible to this process: %d", len(devices))
	}
	context, err := cuda.Retain(ordinal)
	if err != nil {
		return nil, Info{}, err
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
	switch result, _ := errors.AsType[cuda.Result](err); result {
	case cuda.ErrOutOfMemory:
		return fmt.Errorf("%w: %w", ErrOutOfMemory, err)
	case cuda.ErrInvalidValue, cuda.ErrInvalidImage, cuda.ErrInvalidPTX, cuda.ErrNotFound, cuda.ErrAlreadyRegistered:
		return fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return err
}

func (d *cudaDevice) freeBytes() (free int64, err error) {
	err = d.do(func() (err error) {
		free, err = cuda.FreeBytes()
		return err
	})
	return free, err
}

func (d *cudaDevice) close() error {
	d.watcher.polling.Wait()
	d.visits.Wait()
	return errors.Join(d.do(d.spare.destroy), d.context.Release())
}
