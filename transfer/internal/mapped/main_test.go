package mapped

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	childVariable = "TELPHER_TEST_MAPPED_CHILD"
	readWrite     = memory.Read | memory.Write
)

// The places of the transports in what New returns.
const (
	byProcess = iota
	byShm
	byIPC
)

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		obey()
		return
	}
	goleak.VerifyTestMain(m)
}

// An agent is as much of one as these transports need.
type agent struct {
	testing.TB
	engine *memory.Engine
	paths  []transport.Transport
}

func newAgent(t testing.TB) *agent {
	a := &agent{TB: t, engine: memory.NewEngine(nil)}
	a.paths = testutil.Must(New(transport.Env{Engine: a.engine}))(t)
	t.Cleanup(func() {
		for _, path := range a.paths {
			testutil.Check(t, path.Close())
		}
		testutil.Check(t, a.engine.Close())
	})
	return a
}

func newArea(kind memory.Kind, b memory.Backing, size int64) *memory.Area {
	return memory.NewArea(memory.Description{ID: rand.Uint64(), Size: size, Kind: kind, Access: readWrite}, b)
}

var deviceKinds = map[string]device.Kind{"local": device.Local, "managed": device.Managed, "pinned": device.Pinned}

// area makes "bytes", "shared", "file", or a driver's kind of memory, as in "cuda/local".
func (a *agent) area(what string, size int64) *memory.Area {
	switch what {
	case "bytes":
		return newArea(memory.Host, memory.Backing{Bytes: make([]byte, size)}, size)
	case "file":
		file := testutil.Must(os.Create(filepath.Join(a.TempDir(), "region")))(a)
		a.Cleanup(func() { file.Close() })
		testutil.Check(a, file.Truncate(size))
		return newArea(memory.File, memory.Backing{File: file}, size)
	}
	var dev *device.Device
	driver, kindName, onDevice := strings.Cut(what, "/")
	if onDevice {
		dev = devicetest.Open(a, driver)
	}
	kind, backing, free, err := a.engine.Alloc(a.Context(), dev, deviceKinds[kindName], size)
	testutil.Check(a, err)
	a.Cleanup(func() { testutil.Check(a, free()) })
	return newArea(kind, backing, size)
}

// access reads or writes a whole area by other means than those under test.
func (a *agent) access(area *memory.Area, b []byte, write bool) {
	switch {
	case area.DeviceName() == "" && write:
		testutil.Check(a, area.CopyIn(b, 0))
	case area.DeviceName() == "":
		testutil.Check(a, area.CopyOut(b, 0))
	default:
		queue := testutil.Must(area.Memory.Device().NewQueue(device.QueueOptions{}))(a)
		defer queue.Close()
		if write {
			testutil.Check(a, queue.Write(a.Context(), area.Memory, b))
		} else {
			testutil.Check(a, queue.Read(a.Context(), b, area.Memory))
		}
	}
}

func (a *agent) read(area *memory.Area) []byte {
	b := make([]byte, area.Size)
	a.access(area, b, false)
	return b
}

// noise is made once, since that is slow under the race detector. Its length is a prime.
var noise = sync.OnceValue(func() []byte {
	b := make([]byte, 1_000_003)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
})

func (a *agent) scramble(area *memory.Area, seed byte) []byte {
	b := make([]byte, area.Size)
	for at := copy(b, noise()[3001*int(seed):]); at < len(b); {
		at += copy(b[at:], noise())
	}
	a.access(area, b, true)
	return b
}

// An offer is a granted area, as its peer learns of it.
type offer struct {
	Path int
	memory.Description
	Ticket []byte
}

func (a *agent) grant(path int, area *memory.Area) (transport.Grant, offer) {
	grant := testutil.Must(a.paths[path].Grant(a.Context(), nil, area))(a)
	return grant, offer{path, area.Description, grant.Ticket()}
}

func (a *agent) tryAttach(o offer) (transport.Remote, error) {
	return a.paths[o.Path].Link(nil).Attach(a.Context(), o.Description, o.Ticket)
}

func (a *agent) attach(o offer) transport.Remote {
	remote := testutil.Must(a.tryAttach(o))(a)
	a.Cleanup(remote.Close)
	return remote
}

func (a *agent) borrow(area *memory.Area) transport.Remote {
	_, o := a.grant(byProcess, area)
	return a.attach(o)
}

func (a *agent) link() transport.Link { return a.paths[byProcess].Link(nil) }

func newList(locals []*memory.Area, remotes []transport.Remote, pieces ...transport.Piece) *transport.List {
	l := &transport.List{Locals: locals, Remotes: remotes, Pieces: pieces}
	for _, piece := range pieces {
		l.Bytes += piece.Size
	}
	return l
}

func between(local *memory.Area, remote transport.Remote, pieces ...transport.Piece) *transport.List {
	return newList([]*memory.Area{local}, []transport.Remote{remote}, pieces...)
}

func start(ctx context.Context, plan transport.Plan, direction transport.Direction) error {
	result := make(chan error, 1)
	plan.Start(ctx, direction, func(err error) { result <- err })
	return <-result
}

func (a *agent) move(l *transport.List, direction transport.Direction, reused bool) error {
	plan, err := a.link().Plan(l, reused)
	if err != nil {
		return err
	}
	defer plan.Close()
	return start(a.Context(), plan, direction)
}

func (a *agent) atomic(remote transport.Remote, offset int64, op memory.Atomic) (old uint64, err error) {
	result := make(chan error, 1)
	a.link().Atomic(a.Context(), remote, offset, op, func(was uint64, err error) { old = was; result <- err })
	err = <-result
	return old, err
}
