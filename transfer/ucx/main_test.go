package ucx

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	roleVariable = "UCXTEST_ROLE"
	regionBytes  = 64 << 20
	// quietTime is how long a test watches for bytes that must not come.
	quietTime = 300 * time.Millisecond
)

func TestMain(m *testing.M) {
	if role := os.Getenv(roleVariable); role != "" {
		if err := play(strings.Fields(role)); err != nil {
			fmt.Fprintln(os.Stderr, "the test's peer:", err)
			os.Exit(1)
		}
		return
	}
	transfertest.Main(m, setup)
}

// play is the other process. It prints one line when it is ready, and ends with its standard input.
func play(role []string) error {
	plugin := transport.Plug(func(env transport.Env) (transport.Transport, error) {
		opened, err := open(env, Options{})
		if err == nil && strings.HasPrefix(role[0], "small-") {
			opened.(*node).packedBytes = 0
		}
		return opened, err
	})
	agent, err := transfer.NewAgent(transfer.Options{Transports: []transfer.Transport{plugin}})
	if err != nil {
		return err
	}
	shared, err := unix.Mmap(3, 0, regionBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return err
	}
	region, err := agent.RegisterBytes(shared, transfer.ReadWrite)
	if err != nil {
		return err
	}
	if role[0] == "target" {
		address, _ := agent.Address().MarshalText()
		key, _ := region.Key().MarshalText()
		fmt.Printf("%s %s\n", address, key)
	} else if err := hammer(agent, region, role); err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

// hammer keeps requests of one kind in flight for ever, whatever becomes of them.
func hammer(agent *transfer.Agent, local *transfer.Region, role []string) error {
	ctx := context.Background()
	address, addressErr := transfer.ParseAddress(role[1])
	key, keyErr := transfer.ParseKey(role[2])
	endpoint, err := agent.Connect(ctx, address, transfer.EndpointOptions{Path: transfer.UCX})
	if err := errors.Join(addressErr, keyErr, err); err != nil {
		return err
	}
	scattered := func(k transfer.Key) transfer.Span { return k.Span(0, 64).Strided(200, 128) }
	post := map[string]func() *transfer.Request{
		"put": func() *transfer.Request {
			return endpoint.Put(ctx, local.Span(0, 8<<20), key.Span(0, 8<<20), transfer.PostOptions{})
		},
		"get": func() *transfer.Request {
			return endpoint.Get(ctx, local.Span(0, 1<<20), key.Span(0, 1<<20), transfer.PostOptions{})
		},
		"small-puts": func() *transfer.Request {
			return endpoint.Put(ctx, scattered(local.Key()), scattered(key), transfer.PostOptions{})
		},
		"small-gets": func() *transfer.Request {
			return endpoint.Get(ctx, scattered(local.Key()), scattered(key), transfer.PostOptions{})
		},
	}[strings.Replace(role[0], "packed-", "small-", 1)]
	if err := post().Wait(ctx); err != nil {
		return err
	}
	for range 16 {
		go func() {
			for {
				if post().Wait(ctx) != nil {
					time.Sleep(10 * time.Millisecond)
				}
			}
		}()
	}
	fmt.Println("running")
	return nil
}

// A process is a peer whose one region the test can see.
type process struct {
	*exec.Cmd
	memory []byte
	said   []string
}

func startProcess(t testing.TB, role string) *process {
	t.Helper()
	file := os.NewFile(uintptr(testutil.Must(unix.MemfdCreate("region", unix.MFD_CLOEXEC))(t)), "region")
	defer file.Close()
	testutil.Check(t, file.Truncate(regionBytes))
	p := &process{Cmd: exec.Command(testutil.Must(os.Executable())(t))}
	p.memory = testutil.Must(unix.Mmap(int(file.Fd()), 0, regionBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))(t)
	// With malloc's memory full of twos, UCX crashes wherever it lacks clearRequest.
	p.Env = append(os.Environ(), roleVariable+"="+role, "MALLOC_PERTURB_=253")
	p.ExtraFiles, p.Stderr = []*os.File{file}, os.Stderr
	testutil.Must(p.StdinPipe())(t)
	output := testutil.Must(p.StdoutPipe())(t)
	testutil.Check(t, p.Start())
	t.Cleanup(func() {
		p.kill()
		testutil.Check(t, unix.Munmap(p.memory))
	})
	p.said = strings.Fields(testutil.Must(bufio.NewReader(output).ReadString('\n'))(t))
	return p
}

func (p *process) kill() {
	_ = p.Process.Kill() // it may be dead already
	_ = p.Wait()
}

func (p *process) stop(t testing.TB) {
	t.Helper()
	testutil.Check(t, p.Process.Signal(syscall.SIGSTOP))
	testutil.Check(t, unix.Waitid(unix.P_PID, p.Process.Pid, &unix.Siginfo{}, unix.WSTOPPED, nil))
}

func (p *process) resume(t testing.TB) {
	t.Helper()
	testutil.Check(t, p.Process.Signal(syscall.SIGCONT))
}

// An agent shows the test its transport and its latest link.
type agent struct {
	*transfer.Agent
	node *node
	link *link
}

type spy struct {
	*node
	agent *agent
}

func (s spy) Link(peer transport.Peer) transport.Link {
	s.agent.link = s.node.Link(peer).(*link)
	return s.agent.link
}

func newAgent(t testing.TB, opts transfer.Options) *agent {
	t.Helper()
	a := &agent{}
	opts.Transports = []transfer.Transport{transport.Plug(func(env transport.Env) (transport.Transport, error) {
		opened, err := open(env, Options{})
		a.node, _ = opened.(*node)
		return spy{a.node, a}, err
	})}
	var err error
	if a.Agent, err = transfer.NewAgent(opts); errors.Is(err, transfer.ErrNoPath) {
		testutil.Need(t, "ucx", err)
	}
	testutil.Check(t, err)
	t.Cleanup(func() { testutil.Check(t, a.Close(context.Background())) })
	return a
}

func (a *agent) region(t testing.TB, fill byte) *transfer.Region {
	t.Helper()
	r := testutil.Must(a.Alloc(t.Context(), regionBytes, transfer.ReadWrite))(t)
	fillWith(r.Bytes(), fill)
	return r
}

func fillWith(b []byte, value byte) {
	b[0] = value
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}

// A rig is an initiator in this process, with a live session to a target's region.
type rig struct {
	*transfer.Endpoint
	initiator *agent
	address   transfer.Address
	local     *transfer.Region
	key       transfer.Key
}

func newRig(t testing.TB, initiator *agent, address transfer.Address, key transfer.Key) *rig {
	t.Helper()
	r := &rig{initiator: initiator, address: address, local: initiator.region(t, 0), key: key}
	r.Endpoint = testutil.Must(initiator.Connect(t.Context(), address, transfer.EndpointOptions{Path: transfer.UCX}))(t)
	testutil.Must(r.Route(t.Context(), r.local.Key(), key))(t)
	return r
}

func withTargetProcess(t testing.TB) (*rig, *process) {
	t.Helper()
	// Neither may end a request that a test expects to end otherwise.
	initiator := newAgent(t, transfer.Options{Silence: 2 * testutil.Patience, Timeout: 2 * testutil.Patience})
	target := startProcess(t, "target")
	return newRig(t, initiator, testutil.Must(transfer.ParseAddress(target.said[0]))(t), testutil.Must(transfer.ParseKey(target.said[1]))(t)), target
}

func (r *rig) put(ctx context.Context, offset, size int64) *transfer.Request {
	return r.Put(ctx, r.local.Span(offset, size), r.key.Span(offset, size), transfer.PostOptions{})
}

func (r *rig) get(ctx context.Context, offset, size int64) *transfer.Request {
	return r.Get(ctx, r.local.Span(offset, size), r.key.Span(offset, size), transfer.PostOptions{})
}

// soon is a deadline that a test means to pass.
func soon(t testing.TB) context.Context { return testutil.Within(t, 100*time.Millisecond) }

func wantToEndWith(t testing.TB, request *transfer.Request, want error) {
	t.Helper()
	patience := testutil.Within(t, testutil.Patience/2)
	if err := request.Wait(patience); !errors.Is(err, want) || patience.Err() != nil {
		t.Fatalf("got %v, want %v within %v", err, want, testutil.Patience/2)
	}
}
