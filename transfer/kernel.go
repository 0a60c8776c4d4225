package transfer

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/ring"
)

const (
	maxKernelChannels   = 256
	defaultRingCommands = 1 << 13
	maxRingCommands     = 1 << 16
	// kernelCheckTime is how often a request looks for the failures that nothing announces.
	kernelCheckTime = 100 * time.Millisecond
)

var (
	errKernelRequestClosed = fault.Errorf(ErrClosed, "the kernel's request")
	errNoKernelRequest     = fault.Invalidf("a KernelRequest that PrepareKernel did not make")
	errMemoryFreed         = fault.Errorf(ErrClosed, "memory of the kernel's request is freed")
)

// KernelOptions configure a [KernelRequest]. The zero value is one channel, for the device of the local list.
type KernelOptions struct {
	// Device runs the kernels, and is a CUDA GPU or the host. The default is that of the first local region that has one.
	Device *device.Device
	// Channels is how many streams of calls are ordered independently, up to 256. The default is 1.
	Channels int
	// RingCommands is how many calls can wait for the proxy in each channel: a power of two up to 65,536. The default is 8,192.
	// With a proxy, a channel takes 256 KiB of host memory, and 544 bytes for each command.
	RingCommands int
}

// A KernelRequest is a list that both kernels and the host can post. The first failure of a kernel's
// call is final, and so is the loss of the connection or of any of its regions.
// A process can have 4,096 open for each GPU, and as many for all host devices together.
//
// include/telpher_device.cuh has the kernel's calls, their order, and the rules for kernels that wait.
// The request does not reconnect, so prepare another after a failure. Bytes that were on their way may still land
// at the peer, with or without the signal that follows them.
//
// While a process has a request open for a GPU it puts off unmapping CUDA IPC memory, which would stall the proxy
// behind a waiting kernel. So a peer's [Region.Close] of such memory waits for the request.
type KernelRequest struct {
	list   *List
	handle *ring.Handle
	direct bool
	// anchor is in flight for as long as kernels can touch the regions, so whatever ends a request ends this one.
	anchor *Request
	// watched are the areas that a device knows. Their owner can free them without a word, and then waits for the anchor.
	watched []*memory.Area
	// gone closes when everything is released, or failure says why it is not.
	gone    chan struct{}
	failure error

	mu sync.Mutex
	// posts has the host's requests that may be in flight.
	posts []*Request
}

func (k *KernelRequest) zero() bool { return k == nil || k.anchor == nil }

// PrepareKernel returns a request, and the handle by which kernels use it: a telpher::Handle of
// include/telpher_device.cuh, or the Handle of a [KernelChannel] on the host device.
//
// Descriptor i of local is paired with descriptor i of remote, and has its size. inline is remote memory
// without a source, for values and signals, and each of its descriptors begins at a multiple of 8.
// A strided span counts as that many descriptors, and any list may be empty.
//
// ctx bounds only this call. On a GPU it may wait for running kernels, so prepare before launching one that waits.
//
// An inline descriptor cannot be in a file, and takes signals only in a [ReadWrite] region. A peer that only receives
// needs no request. It may prepare one with empty lists, so that its kernel's wait ends if the sender dies.
func (e *Endpoint) PrepareKernel(ctx context.Context, local, remote, inline []Span, opts KernelOptions) (_ *KernelRequest, handle uint64, err error) {
	if e.zero() {
		return nil, 0, errNoEndpoint
	}
	ctx, cancel := e.agent.bounded(ctx)
	defer cancel()
	lists, err := newKernelLists(local, remote, inline)
	if err == nil {
		err = opts.complete()
	}
	if err != nil {
		return nil, 0, fmt.Errorf("%s %s: %w", prepareKernel, e.address, err)
	}
	if err := e.do(ctx, prepareKernel, nil, nil, lists.checkRegistered); err != nil {
		return nil, 0, err
	}
	k := &KernelRequest{gone: make(chan struct{})}
	if k.list, err = e.Prepare(ctx, local, remote); err != nil {
		return nil, 0, err
	}
	k.anchor = &Request{
		endpoint: e, verb: prepareKernel, localKeys: lists.local.keys, remoteKeys: lists.remoteKeys, writes: true,
		stopTimer: func() {}, done: make(chan struct{}),
	}
	k.anchor.ctx, k.anchor.cancel = context.WithCancelCause(context.Background())
	detach := context.AfterFunc(ctx, func() { k.anchor.cancel(context.Cause(ctx)) })
	defer detach()
	if err := k.open(ctx, lists, opts); err != nil {
		k.list.Close()
		k.anchor.finish(err)
		return nil, 0, k.anchor.err
	}
	go k.supervise()
	if !detach() {
		return nil, 0, fmt.Errorf("%s %s: %w", prepareKernel, e.address, context.Cause(ctx))
	}
	return k, k.handle.Value, nil
}

const prepareKernel = "prepare a kernel's request for"

func (o *KernelOptions) complete() error {
	o.Channels, o.RingCommands = cmp.Or(o.Channels, 1), cmp.Or(o.RingCommands, defaultRingCommands)
	if o.Channels < 1 || o.Channels > maxKernelChannels {
		return fault.Invalidf("%d channels: want 1 to %d", o.Channels, maxKernelChannels)
	}
	if o.RingCommands < 1 || o.RingCommands > maxRingCommands || o.RingCommands&(o.RingCommands-1) != 0 {
		return fault.Invalidf("a ring of %d commands: want a power of two up to %d", o.RingCommands, maxRingCommands)
	}
	return nil
}

func (k *KernelRequest) open(ctx context.Context, lists *kernelLists, opts KernelOptions) error {
	r := k.anchor
	if err := r.admit(false, nil); err != nil {
		return err
	}
	if err := r.enter(true); err != nil {
		return err
	}
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithDeadline(r.ctx, deadline)
	defer cancel()
	plan, err := planKernel(ctx, r, lists, opts)
	if err != nil {
		return err
	}
	if k.handle, err = ring.Open(ctx, plan.Spec); err != nil {
		return err
	}
	k.direct = plan.Direct()
	k.watched = slices.DeleteFunc(slices.Clone(r.locals), func(a *memory.Area) bool { return a.Memory == device.Memory{} })
	k.handle.Serve(r.ctx, ring.Proxy{
		Carrier: kernelCarrier{r}, Values: r.locals[plan.values].Bytes, ValuesArea: plan.values, Timeout: r.endpoint.agent.options.Timeout, Fail: r.cancel,
	})
	return nil
}

// supervise waits for the request to end, and then takes it from the kernels before it lets go of the regions.
func (k *KernelRequest) supervise() {
	ticker := time.NewTicker(kernelCheckTime)
	defer ticker.Stop()
	for k.Err() == nil {
		select {
		case <-k.anchor.ctx.Done():
		case <-ticker.C:
			k.checkMemory()
		}
	}
	k.anchor.cancel(k.Err())
	k.mu.Lock()
	posts := k.posts
	k.mu.Unlock()
	for _, r := range posts {
		r.cancel(k.Err())
	}
	k.failure = k.handle.Close(ring.StatusOf(context.Cause(k.anchor.ctx)))
	k.list.Close()
	k.anchor.finish(nil)
	for _, r := range posts {
		<-r.done
	}
	close(k.gone)
}

func (k *KernelRequest) checkMemory() {
	for _, area := range k.watched {
		if area.Enter() {
			area.Leave()
		} else if area.Keep() { // one that is deregistered is announced, with its own cause
			area.Drop()
			k.anchor.cancel(errMemoryFreed)
			return
		}
	}
}

// Direct reports whether kernels carry out every call themselves. Otherwise some or all go through the proxy.
//
// A remote region is direct if it is mapped for the kernel's GPU, within the process or by CUDA IPC, and so is every local
// region that is paired with it. If any is not, every signal goes through the proxy, behind the data. So do a GPU's
// signals to host memory, since PCIe would not make them atomic against a CPU's.
//
// The proxy is a goroutine that takes commands from a ring in pinned memory. It polls for 10 ms after a command.
// After a longer silence it naps, and the next command is late by up to 1/512 of that silence, or 4 ms at most.
func (k *KernelRequest) Direct() bool { return !k.zero() && k.direct }

// Put is [List.Put], from the host. It is not ordered against the kernels' calls, and its own failure is not final.
func (k *KernelRequest) Put(ctx context.Context, chosen Selection, opts PostOptions) *Request {
	return k.post(ctx, (*List).Put, chosen, opts)
}

// Get is [List.Get], like Put.
func (k *KernelRequest) Get(ctx context.Context, chosen Selection, opts PostOptions) *Request {
	return k.post(ctx, (*List).Get, chosen, opts)
}

func (k *KernelRequest) post(ctx context.Context, post func(*List, context.Context, Selection, PostOptions) *Request, chosen Selection, opts PostOptions) *Request {
	if k.zero() {
		return refused(errNoKernelRequest)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.Err(); err != nil {
		return k.anchor.endpoint.newRequest(ctx, "post to").run(err, true, nil)
	}
	if len(k.posts) == cap(k.posts) {
		k.posts = slices.DeleteFunc(k.posts, (*Request).ended)
		k.posts = slices.Grow(k.posts, len(k.posts))
	}
	r := post(k.list, ctx, chosen, opts)
	k.posts = append(k.posts, r)
	return r
}

// Flush waits until the proxy has carried out the calls that kernels have made so far. It does not wait for kernels.
func (k *KernelRequest) Flush(ctx context.Context) error {
	if k.zero() {
		return errNoKernelRequest
	}
	ctx, cancel := k.anchor.endpoint.agent.bounded(ctx)
	defer cancel()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	defer context.AfterFunc(k.anchor.ctx, func() { stop(k.Err()) })()
	flushed := k.handle.Flush(ctx.Done())
	if err := k.Err(); err != nil || flushed {
		return err
	}
	return fmt.Errorf("flush a kernel's request: %w", context.Cause(ctx))
}

// Err returns nil while the request works, and otherwise why it has ended.
// A kernel's BadIndex and BadRange are [ErrInvalid] here, and its other statuses their namesakes.
func (k *KernelRequest) Err() error {
	if k.zero() {
		return errNoKernelRequest
	}
	return cmp.Or(k.handle.Mistake(), context.Cause(k.anchor.ctx))
}

// Cancel ends the request soon, for kernels and for the host, with context.Canceled. It does not wait for that.
func (k *KernelRequest) Cancel() {
	if !k.zero() {
		k.anchor.Cancel()
	}
}

// Close ends the request, drops the calls that the proxy has not carried out, and frees the handle. Flush first to keep them.
//
// It waits for calls, not for kernels: one that is still running, or is launched later, gets a status from the handle.
// Once Close has returned nil, neither the request nor any kernel's call touches the local memory.
// For that, a GPU's context, 1 MiB of it for handles, and the pools for tables and rings stay until the process ends.
func (k *KernelRequest) Close(ctx context.Context) error {
	if k.zero() {
		return nil
	}
	k.anchor.cancel(errKernelRequestClosed)
	ctx, cancel := k.anchor.endpoint.agent.bounded(ctx)
	defer cancel()
	select {
	case <-k.gone:
	case <-ctx.Done():
	}
	select {
	case <-k.gone:
		return k.failure
	default:
		return fmt.Errorf("close a kernel's request: a copy is still running: %w", context.Cause(ctx))
	}
}
