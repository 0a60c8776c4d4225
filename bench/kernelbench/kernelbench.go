// Package kernelbench measures transfers that kernels start, beside ending the kernel and posting from the host.
//
// Both agents are in this process, because the kernels of two take turns on one GPU.
package kernelbench

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/transfer"
)

const (
	wordBytes = 8
	// Beside a wait of pollTime, the delay of waking up does not count.
	pollTime = time.Second
)

// sizes are how much each part of the benchmark does.
type sizes struct {
	steps, descriptors, passes int
	bytes                      int64
}

type runner struct {
	sizes
	ctx                     context.Context
	device                  *device.Device
	onGPU                   bool
	kernels                 map[string]*device.Kernel
	sending, receiving      *device.Queue
	sender, receiver        *transfer.Agent
	source, target, signals *transfer.Region
	// failure is where a GPU's kernel leaves a status.
	failure device.Memory
	want    []byte
	rows    []bench.Row
}

// A path is an endpoint, and the rows' name for it.
type path struct {
	*transfer.Endpoint
	name     string
	demanded transfer.Path
}

// Run measures the direct path, and the proxy over TCP. What it allocates outside the agents goes when the device closes.
func Run(ctx context.Context, dev *device.Device, quick bool) (rows []bench.Row, err error) {
	r := &runner{ctx: ctx, device: dev, sizes: sizes{steps: 2000, descriptors: 1 << 19, passes: 3, bytes: 1 << 30}}
	if quick {
		r.sizes = sizes{steps: 100, descriptors: 1 << 15, passes: 3, bytes: 32 << 20}
	}
	if !(*gpu.Device)(dev).Can().Pointers {
		return nil, fmt.Errorf("%w: kernels of %s cannot start transfers: want cuda or host", device.ErrInvalid, dev.Info().Name)
	}
	if err := bench.NeedMemory(3*r.bytes+bench.OnHost(dev, 2*r.bytes), quick); err != nil {
		return nil, err
	}
	for _, agent := range []**transfer.Agent{&r.sender, &r.receiver} {
		if *agent, err = transfer.NewAgent(transfer.Options{}); err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, (*agent).Close(context.WithoutCancel(ctx))) }()
	}
	if err := r.open(); err != nil {
		return nil, err
	}
	for _, p := range []path{{name: "direct", demanded: transfer.InProcess}, {name: "proxy", demanded: transfer.TCP}} {
		if err := r.measure(p); err != nil {
			return nil, fmt.Errorf("%s: %w", p.name, err)
		}
	}
	return r.rows, nil
}

func (r *runner) open() error {
	module, err := r.device.LoadModule(device.Source{PTX: kernelsPTX, Host: hostKernels})
	if err != nil {
		return err
	}
	r.onGPU, r.kernels = (*gpu.Device)(r.device).Can().PTXKernels, map[string]*device.Kernel{}
	for name := range hostKernels {
		if r.kernels[name], err = module.Kernel(name); err != nil {
			return err
		}
	}
	var errs [6]error
	r.sending, errs[0] = r.device.NewQueue(device.QueueOptions{})
	r.receiving, errs[1] = r.device.NewQueue(device.QueueOptions{})
	r.failure, errs[2] = r.device.Alloc(device.Pinned, wordBytes)
	r.source, errs[3] = r.sender.AllocOn(r.ctx, r.device, device.Local, r.bytes, transfer.LocalOnly)
	r.target, errs[4] = r.receiver.AllocOn(r.ctx, r.device, device.Local, r.bytes, transfer.ReadWrite)
	r.signals, errs[5] = r.receiver.AllocOn(r.ctx, r.device, device.Local, int64(r.steps)*wordBytes, transfer.ReadWrite)
	clear(r.failure.Bytes())
	r.want = make([]byte, r.bytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(r.want) // never fails
	return errors.Join(errs[:]...)
}

func (r *runner) measure(p path) (err error) {
	if p.Endpoint, err = r.sender.Connect(r.ctx, r.receiver.Address(), transfer.EndpointOptions{Path: p.demanded}); err != nil {
		return err
	}
	defer p.Close()
	relaunch, err := r.latencies(p)
	if err != nil {
		return err
	}
	if err := r.sending.Write(r.ctx, r.source.Memory(), r.want); err != nil {
		return err
	}
	if p.demanded == transfer.InProcess {
		if err := r.bandwidth(p); err != nil {
			return err
		}
	}
	return r.rates(p, relaunch)
}

// prepare pairs the same ranges of source and target, and adds the signals. Closing the endpoint closes the request.
func (r *runner) prepare(p path, size int64, count int, stride int64) (*transfer.KernelRequest, uint64, error) {
	spans := func(region *transfer.Region) []transfer.Span {
		return []transfer.Span{region.Span(0, size).Strided(count, stride)}
	}
	return p.PrepareKernel(r.ctx, spans(r.source), spans(r.target), []transfer.Span{r.signals.Span(0, r.signals.Size())}, transfer.KernelOptions{})
}

// clear zeroes memory, and waits.
func (r *runner) clear(memories ...device.Memory) (err error) {
	for _, m := range memories {
		err = cmp.Or(err, r.sending.Fill(m, make([]byte, 4)))
	}
	return cmp.Or(err, r.sending.Sync(r.ctx))
}

// complete waits for a request. Beside a GPU the host only ever polls, since a sleeping waiter would slow the baselines.
func (r *runner) complete(request *transfer.Request) error {
	for r.onGPU {
		select {
		case <-request.Done():
			return request.Wait(r.ctx)
		default:
			runtime.Gosched()
		}
	}
	return request.Wait(r.ctx)
}

// await is complete for a queue's kernels.
func (r *runner) await(queue *device.Queue) error {
	idle := false
	// A GPU that has failed is never idle, and only Sync says why.
	for began := time.Now(); r.onGPU && !idle && time.Since(began) < pollTime; {
		idle, _ = queue.Idle()
	}
	if !idle {
		if err := queue.Sync(r.ctx); err != nil {
			return err
		}
	}
	if status := r.failure.Bytes()[0]; status != 0 {
		return fmt.Errorf("a kernel ended with status %d", status)
	}
	return nil
}

// verify checks that the target has the source's bytes in count ranges.
func (r *runner) verify(size, count, stride int64) error {
	got := make([]byte, count*stride)
	front, err := r.target.Memory().Slice(0, count*stride)
	if err = cmp.Or(err, r.sending.Read(r.ctx, got, front)); err != nil {
		return err
	}
	for at := int64(0); at < count*stride; at += stride {
		if !bytes.Equal(got[at:][:size], r.want[at:][:size]) {
			return fmt.Errorf("the %d bytes at offset %d arrived wrong", size, at)
		}
	}
	return nil
}

func (r *runner) add(p path, name string, value float64, unit, baselineName string, baseline float64) {
	r.rows = append(r.rows, bench.Row{Name: p.name + ": " + name, Value: value, Unit: unit, BaselineName: baselineName, Baseline: baseline})
}
