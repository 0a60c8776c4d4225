// Package burn is a compute-bound kernel that stands in for a model in
// benchmarks. Like a large matrix product, it puts one block on every
// multiprocessor with all its shared memory and nearly all its registers, so
// that no other kernel can start until the launch ends.
package burn

import (
	"context"
	_ "embed" // for the kernel
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"sync/atomic"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen burn.cu
//go:embed burn.ptx
var burnPTX string

// LaunchTime is about how long one launch takes on an idle device.
const LaunchTime = 1400 * time.Microsecond

const (
	chains     = 54
	totalBytes = 4
)

// A Burner launches the kernel, on one queue at a time.
type Burner struct {
	module   *device.Module
	kernel   *device.Kernel
	grid     device.Grid
	totals   device.Memory // a word for each thread, to which every launch adds
	rounds   uint32
	launches atomic.Uint32
}

// New loads the kernel and sizes it to LaunchTime. The device should be idle.
func New(dev *device.Device) (b *Burner, err error) {
	info := dev.Info()
	b = &Burner{grid: device.Grid{Blocks: info.Processors, Threads: 1024, SharedBytes: info.SharedBytes}, rounds: 1024}
	if (*gpu.Device)(dev).Can().GoKernels {
		b.grid.Threads = 16
	}
	b.module, err = dev.LoadModule(device.Source{PTX: burnPTX, Host: map[string]device.HostKernel{"burn": burnOnHost}})
	if err != nil {
		return nil, err
	}
	if b.kernel, err = b.module.Kernel("burn"); err == nil {
		b.totals, err = dev.Alloc(device.Local, int64(b.grid.Blocks*b.grid.Threads*totalBytes))
	}
	if err == nil {
		err = b.calibrate(dev)
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

func (b *Burner) calibrate(dev *device.Device) error {
	queue, err := dev.NewQueue(device.QueueOptions{})
	if err != nil {
		return err
	}
	defer queue.Close()
	// The first passes also raise an idle GPU's clock.
	for range 4 {
		fastest := time.Duration(math.MaxInt64)
		for range 8 {
			start := time.Now()
			if err := errors.Join(b.Launch(queue), queue.Sync(context.Background())); err != nil {
				return err
			}
			fastest = min(fastest, time.Since(start))
		}
		b.rounds = max(1, uint32(time.Duration(b.rounds)*LaunchTime/fastest))
	}
	b.launches.Store(0)
	return queue.Fill(b.totals, []byte{0})
}

// Launch queues the kernel once.
func (b *Burner) Launch(queue *device.Queue) error {
	err := queue.Launch(b.kernel, b.grid, b.totals, b.rounds)
	if err == nil {
		b.launches.Add(1)
	}
	return err
}

// Check waits for the queue, and fails unless every thread of every launch so
// far did all its arithmetic.
func (b *Burner) Check(ctx context.Context, queue *device.Queue) error {
	totals := make([]byte, b.totals.Size())
	if err := queue.Read(ctx, totals, b.totals); err != nil {
		return err
	}
	for thread := range b.grid.Threads {
		want := b.launches.Load() * compute(uint32(thread), b.rounds)
		for block := range b.grid.Blocks {
			if got := binary.LittleEndian.Uint32(totals[(block*b.grid.Threads+thread)*totalBytes:]); got != want {
				return fmt.Errorf("burn: thread %d of block %d computed %#x, want %#x", thread, block, got, want)
			}
		}
	}
	return nil
}

// Close releases the kernel. Let its launches finish first.
func (b *Burner) Close() (err error) {
	if b.totals != (device.Memory{}) {
		err, b.totals = b.totals.Free(), device.Memory{}
	}
	return errors.Join(err, b.module.Close())
}

func burnOnHost(block int, grid device.Grid, args []any) error {
	totals, rounds := args[0].(device.Memory).Bytes(), args[1].(uint32)
	for thread := range grid.Threads {
		total := totals[(block*grid.Threads+thread)*totalBytes:]
		binary.LittleEndian.PutUint32(total, binary.LittleEndian.Uint32(total)+compute(uint32(thread), rounds))
	}
	return nil
}

// compute is one thread's work. It is odd, so that no count of launches hides in it.
func compute(thread, rounds uint32) (folded uint32) {
	var state [chains]uint32
	for c := range state {
		state[c] = thread*chains + uint32(c)
	}
	for round := range rounds {
		for c := range state {
			state[c] = state[c]*1664525 + round
		}
	}
	for _, value := range state {
		folded ^= value
	}
	return folded | 1
}
