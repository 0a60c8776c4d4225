package memory

import (
	"errors"
	"fmt"
	"log/slog"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/pool"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// An Engine has what one agent needs to reach its areas. It is safe for concurrent use.
type Engine struct {
	log *slog.Logger
	// rigs maps a device's name to its *Rig. Making one can wait for a running kernel, so finding one takes no lock.
	rigs       sync.Map
	fileStages *shelf

	mu         sync.Mutex
	allocators map[*device.Device]*pool.Default
	closed     bool
}

var errClosed = fmt.Errorf("agent: %w", fault.ErrClosed)

// NewEngine returns an engine that takes nothing until it is used.
func NewEngine(log *slog.Logger) *Engine {
	if log == nil {
		log = slog.New(slog.DiscardHandler)
	}
	return &Engine{log: log, fileStages: plainShelf(), allocators: map[*device.Device]*pool.Default{}}
}

var kinds = [...]Kind{device.Local: Device, device.Managed: Managed, device.Pinned: Pinned}

// Adopt classifies a caller's memory. It readies the memory's device now, because
// loading a module later could wait for a kernel that is waiting for a transfer.
func (e *Engine) Adopt(m device.Memory) (Kind, Backing, error) {
	if _, err := m.Slice(0, 0); err != nil {
		return 0, Backing{}, err
	}
	if inHostMemory(m.Device(), m.Kind()) {
		return kinds[m.Kind()], Backing{Bytes: m.Bytes(), Memory: m}, nil
	}
	if _, err := e.Rig(m.Device().Info().Name); err != nil {
		return 0, Backing{}, err
	}
	return kinds[m.Kind()], Backing{Memory: m}, nil
}

func inHostMemory(dev *device.Device, kind device.Kind) bool {
	return kind == device.Pinned || (*gpu.Device)(dev).Can().HostMemory
}

// DeviceName names the device whose rig moves the bytes. It is empty for host memory and files.
func (b *Backing) DeviceName() string {
	if b.Bytes != nil {
		return ""
	}
	return b.Memory.Device().Info().Name
}

// Rig returns the rig of a device, and makes it on first use.
func (e *Engine) Rig(deviceName string) (*Rig, error) {
	if r, ok := e.rigs.Load(deviceName); ok {
		return r.(*Rig), nil
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.closed {
		return nil, errClosed
	}
	if r, ok := e.rigs.Load(deviceName); ok {
		return r.(*Rig), nil
	}
	r, err := newRig(deviceName)
	if err != nil {
		return nil, fmt.Errorf("readying %s for transfers: %w", deviceName, err)
	}
	e.log.Debug("device ready for transfers", "device", deviceName)
	e.rigs.Store(deviceName, r)
	return r, nil
}

// GPUs names the CUDA devices that have a rig.
func (e *Engine) GPUs() (names []string) {
	for name, r := range e.rigs.Range {
		if r.(*Rig).HasKernels() {
			names = append(names, name.(string))
		}
	}
	return names
}

// Close releases everything, once nothing uses the engine. On a GPU it waits for running kernels.
func (e *Engine) Close() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.closed = true
	var errs []error
	for _, allocator := range e.allocators {
		errs = append(errs, unlessClosed(allocator.Close()))
	}
	for _, r := range e.rigs.Range {
		errs = append(errs, r.(*Rig).close())
	}
	clear(e.allocators)
	e.rigs.Clear()
	return errors.Join(errs...)
}

// unlessClosed drops the error of releasing what a caller's device took with it.
func unlessClosed(err error) error {
	if errors.Is(err, device.ErrClosed) {
		return nil
	}
	return err
}
