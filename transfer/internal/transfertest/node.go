package transfertest

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

var listeners atomic.Uint32

// loopback returns where to listen. Each address is a test's own, so a port that it gives up and dials again is nobody else's.
func loopback() string {
	return fmt.Sprintf("127.%d.%d.%d:0", 64+os.Getpid()>>8%128, byte(os.Getpid()), 1+listeners.Add(1)%250)
}

// A node is a host as a test sees it. It has either of host and process.
type node struct {
	t       *testing.T
	host    *host
	process *process
	started start
	address transfer.Address
}

// newNode starts an agent, in p or else in this process, until the test ends.
func newNode(t *testing.T, p *process, how start) *node {
	n := &node{t: t, process: p, started: how}
	if p == nil {
		n.host = &host{}
	}
	t.Cleanup(n.end)
	n.start()
	return n
}

// start starts the agent again after the first time, with the same address.
func (n *node) start() {
	n.t.Helper()
	if n.host == nil && n.process == nil {
		n.process = testutil.Must(takeProcess())(n.t)
	}
	var reply Reply
	var err error
	// A peer that another test is starting holds this process's sockets until its exec.
	eventually(func() bool { reply, err = n.do(n.started); return !errors.Is(err, syscall.EADDRINUSE) })
	testutil.Check(n.t, cmp.Or(err, n.address.UnmarshalText(reply.Data)))
	n.started.Listen = HostPort(n.address)
}

func (n *node) end() {
	if n.process != nil {
		n.resume()
	} else if n.host == nil {
		return
	}
	if _, err := n.do(finish{}); err != nil {
		n.t.Errorf("closing the agent %q: %v", n.started.Name, err)
	}
	if n.process != nil && (n.t.Failed() || !strings.HasPrefix(n.started.Listen, "127.")) {
		n.kill()
	} else if n.process != nil {
		n.process.spare()
	}
}

func (n *node) do(c command) (Reply, error) {
	if n.host != nil {
		return n.host.do(c)
	}
	return n.process.do(c)
}

func (n *node) must(c command) Reply {
	n.t.Helper()
	reply, err := n.do(c)
	if err != nil {
		n.t.Fatalf("%T at the agent %q: %v", c, n.started.Name, err)
	}
	return reply
}

func (n *node) stop()   { testutil.Check(n.t, n.process.stop()) }
func (n *node) resume() { testutil.Check(n.t, n.process.resume()) }

// kill ends the agent as abruptly as its place allows.
func (n *node) kill() {
	if n.host != nil {
		n.must(finish{})
		return
	}
	n.process.kill()
	n.process = nil
}

func (n *node) connect(to *node, path transfer.Path) {
	n.t.Helper()
	n.must(connect{string(testutil.Must(to.address.MarshalText())(n.t)), path})
}

// A buffer is a block as a test sees it.
type buffer struct {
	transfer.Key
	node *node
	id   string
}

// create returns a region that holds the seed's pattern.
func (n *node) create(m Memory, size int64, access transfer.Access, seed int) buffer {
	n.t.Helper()
	m.need(n.t)
	id := n.must(create{m, size, access}).Text
	b := buffer{testutil.Must(transfer.ParseKey(id))(n.t), n, id}
	b.fill(seed)
	return b
}

func (b buffer) all() transfer.Span { return b.Span(0, b.Size()) }

func (b buffer) fill(seed int) {
	b.node.t.Helper()
	b.node.must(write{Block: b.id, Size: b.Size(), Seed: seed})
}

// holds checks the whole region against a pattern.
func (b buffer) holds(seed int) {
	b.node.t.Helper()
	b.startsWith(pattern(seed, b.Size()))
}

// startsWith ends the test unless the region begins with the parts, end to end.
func (b buffer) startsWith(parts ...[]byte) {
	b.node.t.Helper()
	var size int64
	for _, part := range parts {
		size += int64(len(part))
	}
	if b.node.must(read{b.id, 0, size, true}).Numbers[0] == checksum(parts...) {
		return
	}
	got, want := b.node.must(read{b.id, 0, size, false}).Data, slices.Concat(parts...)
	if bytes.Equal(got, want) {
		b.node.t.Fatalf("the bytes of the agent %q came late", b.node.started.Name)
	}
	at := 0
	for got[at] == want[at] {
		at++
	}
	end := min(at+16, len(got))
	b.node.t.Fatalf("the agent %q has % x from byte %d of %d, want % x", b.node.started.Name, got[at:end], at, size, want[at:end])
}

func (b buffer) markers() uint64 {
	b.node.t.Helper()
	return b.node.must(read{b.id, 0, b.Size(), true}).Numbers[1]
}
