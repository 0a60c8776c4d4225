package kerneltest

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"net/rpc"
	"os/exec"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/ring"
)

// A way is where the peer is, and the path that is demanded.
type way struct {
	name   string
	nearby bool
	path   transfer.Path
}

var (
	direct, proxy         = way{name: "direct"}, way{name: "tcp", path: transfer.TCP}
	nearDirect, nearProxy = way{"direct-in-process", true, ""}, way{"tcp-in-process", true, transfer.TCP}
	overUCX               = way{name: "ucx", path: transfer.UCX}
)

// A level is a telpher::Level, and how many threads the script has. Partial warps are on purpose.
type level struct {
	name            string
	number, threads int
}

var levels = []level{{"thread", 0, 1}, {"warp", 1, 32}, {"block", 2, 200}, {"part-of-a-warp", 1, 20}}

// A rig is a node whose kernels send, and its peer.
type rig struct {
	*Node
	way
	address  transfer.Address // of the peer
	endpoint *transfer.Endpoint
	peer     *rpc.Client
	process  *exec.Cmd
	// These are pinned, and made once: allocating could wait for a kernel.
	steps, report, lists device.Memory
}

func each(t *testing.T, ways []way, test func(*testing.T, *rig)) {
	for _, driver := range []string{"host", "cuda"} {
		for _, w := range ways {
			t.Run(driver+"/"+w.name, func(t *testing.T) { test(t, newRig(t, Config{Driver: driver}, w)) })
		}
	}
}

func newRig(t *testing.T, config Config, w way) *rig {
	t.Helper()
	devicetest.Open(t, config.Driver)
	r := &rig{Node: &Node{}, way: w}
	config.UCX = w == overUCX
	var address []byte
	err := r.Open(config, &address)
	if config.UCX && errors.Is(err, transfer.ErrNoPath) {
		testutil.Need(t, "ucx", err)
	}
	testutil.Check(t, err)
	var conn io.ReadWriteCloser
	if w.nearby {
		near, far := net.Pipe()
		go serve(far)
		conn = near
	} else {
		r.process, conn, err = spawn()
		testutil.Check(t, err)
	}
	r.peer = rpc.NewClient(conn)
	t.Cleanup(func() {
		testutil.Check(t, r.Close(struct{}{}, nil))
		if r.process == nil || r.process.ProcessState == nil {
			r.ask(t, "Close", struct{}{}, nil)
		}
		if r.peer.Close(); r.process != nil && r.process.ProcessState == nil {
			testutil.Check(t, r.process.Wait())
		}
	})
	r.ask(t, "Open", config, &address)
	r.address = testutil.Must(transfer.ParseAddress(string(address)))(t)
	r.endpoint = testutil.Must(r.agent.Connect(t.Context(), r.address, transfer.EndpointOptions{Path: w.path}))(t)
	for _, m := range []*device.Memory{&r.steps, &r.report, &r.lists} {
		*m = testutil.Must(r.device.Alloc(device.Pinned, 1<<20))(t)
	}
	return r
}

func (r *rig) onGPU() bool { return (*gpu.Device)(r.device).Can().PTXKernels }

func (r *rig) eachLevel(t *testing.T, test func(*testing.T, level)) {
	if !r.onGPU() {
		test(t, levels[0])
		return
	}
	for _, l := range levels {
		t.Run(l.name, func(t *testing.T) { test(t, l) })
	}
}

func (r *rig) ask(t *testing.T, method string, question, answer any) {
	t.Helper()
	testutil.Check(t, r.peer.Call("Node."+method, question, answer))
}

// An area is a region of either node, and what it should hold.
type area struct {
	transfer.Key
	remote bool
	want   []byte
}

func (r *rig) local(t *testing.T, a Allocation) *area {
	t.Helper()
	made := &area{want: make([]byte, a.Size)}
	testutil.Check(t, r.Alloc(a, &made.Key))
	return made
}

func (r *rig) remote(t *testing.T, a Allocation) *area {
	t.Helper()
	made := &area{remote: true, want: make([]byte, a.Size)}
	r.ask(t, "Alloc", a, &made.Key)
	return made
}

func open(size int64) Allocation { return Allocation{Size: size, Access: transfer.ReadWrite} }

func (a *area) whole() []transfer.Span { return []transfer.Span{a.Span(0, a.Size())} }

func (r *rig) scramble(t *testing.T, random *rand.ChaCha8, areas ...*area) {
	t.Helper()
	for _, a := range areas {
		if _, _ = random.Read(a.want); a.remote {
			r.ask(t, "Write", Content{a.Key, a.want}, nil)
		} else {
			testutil.Check(t, r.Write(Content{a.Key, a.want}, nil))
		}
	}
}

func (r *rig) verify(t *testing.T, areas ...*area) {
	t.Helper()
	for i, a := range areas {
		var got []byte
		if a.remote {
			r.ask(t, "Read", a.Key, &got)
		} else {
			testutil.Check(t, r.Read(a.Key, &got))
		}
		if !bytes.Equal(got, a.want) {
			at := 0
			for got[at] == a.want[at] {
				at++
			}
			t.Fatalf("area %d has %#x at byte %d, want %#x", i, got[at], at, a.want[at])
		}
	}
}

func (r *rig) prepare(t *testing.T, local, remote, inline []transfer.Span, opts transfer.KernelOptions) (*transfer.KernelRequest, uint64) {
	t.Helper()
	opts.Device = r.device
	request, handle, err := r.endpoint.PrepareKernel(t.Context(), local, remote, inline, opts)
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, request.Close(context.Background())) })
	return request, handle
}

// A launch is a script. With repeat it runs again and again until a step fails.
type launch struct {
	handle          uint64
	level           level
	steps           []step
	timeout, repeat time.Duration
}

func (r *rig) start(t *testing.T, l launch) {
	t.Helper()
	copy(view[step](r.steps.Bytes()), l.steps)
	clear(r.report.Bytes())
	if l.timeout == 0 {
		l.timeout = patience
	}
	testutil.Check(t, r.queue.Launch(r.kernels["script"], device.Grid{Blocks: 1, Threads: l.level.threads},
		l.handle, uint32(l.level.number), r.steps, uint32(len(l.steps)), uint64(l.timeout), uint64(l.repeat), r.report))
}

// begun is how many steps the running script has begun.
func (r *rig) begun() uint32 { return atomic.LoadUint32(&view[uint32](r.report.Bytes())[0]) }

// finish waits for a script, and returns each step's last status, which all threads must agree on.
func (r *rig) finish(t *testing.T, l launch) (statuses []ring.Status) {
	t.Helper()
	testutil.Check(t, r.queue.Sync(t.Context()))
	for threads := range slices.Chunk(view[ring.Status](r.report.Bytes())[1:][:len(l.steps)*l.level.threads], l.level.threads) {
		if slices.Min(threads) != slices.Max(threads) {
			t.Fatalf("the threads of step %d disagree: %v", len(statuses), threads)
		}
		statuses = append(statuses, threads[0])
	}
	return statuses
}

// expect runs steps, whose statuses must be the given ones, and OK after those.
func (r *rig) expect(t *testing.T, l launch, want ...ring.Status) {
	t.Helper()
	r.start(t, l)
	want = append(want, make([]ring.Status, len(l.steps)-len(want))...)
	if got := r.finish(t, l); !slices.Equal(got, want) {
		t.Fatalf("got the statuses %v, want %v, for steps that begin %+v", got, want, l.steps[:min(len(l.steps), 4)])
	}
}

// list returns a step for indices, which it keeps at a place of its own among 64.
func (r *rig) list(c call, place int, indices ...uint32) step {
	copy(view[uint32](r.lists.Bytes()[place%64<<14:]), indices)
	return step{call: c, count: uint32(len(indices)), memory: r.lists.Address() + uintptr(place%64<<14)}
}
