package memory

import (
	"cmp"
	"context"
	_ "embed" // for the kernels
	"errors"
	"sync"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/pool"
	"github.com/telpher-io/telpher/transfer/internal/spanmover"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen kernels.cu
//go:embed kernels.ptx
var kernelsPTX string

const (
	// maxTurns bounds the operations queued on a device. The rest wait where their contexts can end the wait.
	maxTurns = 64
	// Work of at most briefBytes has a queue of its own, so that it never waits behind a long copy.
	briefBytes = 256 << 10
	wordBytes  = 8
	noteBytes  = MaxSums * sumRecordBytes
)

// A Rig is all that transfers need of one device. It has its own handle, so it
// serves the memory of any of the caller's, and outlives them.
type Rig struct {
	device      *device.Device
	brief, bulk *device.Queue
	mover       *spanmover.Mover
	// Local copies have stages of their own, which a slow peer cannot hold.
	peerStages, copyStages *shelf
	// turns holds a pinned note for each operation that may be queued, which a kernel can read or answer in.
	turns chan device.Memory

	// These are nil unless HasKernels.
	copyTiles, copyOne, copyPages, checkIndices, update, addSums *device.Kernel
	tables                                                       *pool.Pool
	// passingTable holds a long table for one launch. uploading keeps the two together in the bulk queue.
	passingTable device.Memory
	uploading    sync.Mutex
	// indexStages are lent to requests that may be held back for long, so nobody waits for one.
	indexStages *shelf
	express     express
}

func newRig(deviceName string) (*Rig, error) {
	dev, err := device.Open(deviceName)
	if err != nil {
		return nil, err
	}
	r := &Rig{device: dev, turns: make(chan device.Memory, maxTurns)}
	for _, step := range []func() error{r.openQueues, r.pin, r.loadKernels, r.openExpress} {
		if err := step(); err != nil {
			return nil, errors.Join(err, r.close())
		}
	}
	return r, nil
}

func (r *Rig) openQueues() (err error) {
	for _, queue := range []**device.Queue{&r.brief, &r.bulk} {
		if *queue, err = r.device.NewQueue(device.QueueOptions{HighPriority: true}); err != nil {
			return err
		}
	}
	r.mover, err = spanmover.New(r.device)
	return err
}

func (r *Rig) pin() (err error) {
	if r.peerStages, err = pinnedShelf(r, peerStages, PeerStageBytes); err != nil {
		return err
	}
	if r.copyStages, err = pinnedShelf(r, CopyStages, StageBytes); err != nil {
		return err
	}
	notes, err := r.device.Alloc(device.Pinned, maxTurns*noteBytes)
	for at := int64(0); err == nil && at < notes.Size(); at += noteBytes {
		var note device.Memory
		note, err = notes.Slice(at, noteBytes)
		r.turns <- note
	}
	return err
}

func (r *Rig) loadKernels() error {
	if !r.HasKernels() {
		return nil
	}
	module, err := r.device.LoadModule(device.Source{PTX: kernelsPTX})
	if err != nil {
		return err
	}
	return r.useModule(module)
}

func (r *Rig) useModule(module *device.Module) (err error) {
	for name, kernel := range r.kernels() {
		if *kernel, err = module.Kernel(name); err != nil {
			return err
		}
	}
	// The pool keeps what it has taken, because giving memory back waits for running kernels.
	r.tables, err = pool.New(pool.FromDevice(r.device, device.Local), pool.Options{InitialBytes: StageBytes, LimitBytes: maxTableBytes})
	if err == nil {
		r.passingTable, err = r.device.Alloc(device.Local, StageBytes)
	}
	if err == nil {
		r.indexStages, err = pinnedShelf(r, indexStages, StageBytes)
	}
	return err
}

func (r *Rig) kernels() map[string]**device.Kernel {
	return map[string]**device.Kernel{
		"copyTiles": &r.copyTiles, "copyOne": &r.copyOne, "copyPages": &r.copyPages, "checkIndices": &r.checkIndices,
		"update": &r.update, "addSums": &r.addSums,
	}
}

// Device returns the rig's own handle.
func (r *Rig) Device() *device.Device { return r.device }

// HasKernels reports whether the device runs the kernels of this package.
func (r *Rig) HasKernels() bool { return (*gpu.Device)(r.device).Can().PTXKernels }

// run queues work on about size bytes, and waits for it. ctx ends only the wait for a turn:
// queued work cannot be recalled. then, unless nil, reads the note that work was given.
func (r *Rig) run(ctx context.Context, size int64, work func(q *device.Queue, note device.Memory) error, then func(note []byte)) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	note, err := receive(ctx, r.turns)
	if err != nil {
		return err
	}
	defer func() { r.turns <- note }()
	queue := r.bulk
	if size <= briefBytes {
		queue = r.brief
	}
	// Work that failed may be queued in part.
	if err = cmp.Or(work(queue, note), queue.Sync(context.Background())); err == nil && then != nil {
		then(note.Bytes())
	}
	return err
}

// receive spares ctx the making of its channel when there is no need to wait.
func receive[T any](ctx context.Context, from <-chan T) (value T, err error) {
	select {
	case value = <-from:
		return value, nil
	default:
	}
	select {
	case value = <-from:
		return value, nil
	case <-ctx.Done():
		return value, context.Cause(ctx)
	}
}

// Copy has the driver copy each src[i] to dst[i], size bytes in all, and waits.
func (r *Rig) Copy(ctx context.Context, dst, src []device.Memory, size int64) error {
	return r.run(ctx, size, func(q *device.Queue, _ device.Memory) error { return q.CopyBatch(dst, src) }, nil)
}

func (r *Rig) close() error {
	r.express.running.Wait()
	var errs []error
	if r.mover != nil {
		r.mover.Close()
	}
	if r.tables != nil {
		errs = append(errs, r.tables.Close())
	}
	return errors.Join(append(errs, r.device.Close())...)
}
