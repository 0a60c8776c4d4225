package mapped

import (
	"cmp"
	"context"
	"encoding/gob"
	"log"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// A child is a second process, which attaches what it is offered and offers what it is asked for.
type child struct {
	testing.TB
	cmd     *exec.Cmd
	orders  *gob.Encoder
	answers *gob.Decoder
}

// An order is to attach an offer that has a ticket, and otherwise to make one of that path and size.
// The child's offers of GPU memory are successive ranges of one allocation of AllocationBytes.
type order struct {
	Offer           offer
	AllocationBytes int64
	// User, unless 0, is who the child becomes before it answers.
	User int
}

func startChild(t testing.TB) *child {
	c := &child{TB: t, cmd: exec.Command(testutil.Must(os.Executable())(t))}
	c.cmd.Env, c.cmd.Stderr = append(os.Environ(), childVariable+"=1"), os.Stderr
	c.orders, c.answers = gob.NewEncoder(testutil.Must(c.cmd.StdinPipe())(t)), gob.NewDecoder(testutil.Must(c.cmd.StdoutPipe())(t))
	testutil.Check(t, c.cmd.Start())
	t.Cleanup(func() { _, _ = c.cmd.Process.Kill(), c.cmd.Wait() })
	return c
}

func (c *child) ask(o order) (answer offer) {
	testutil.Check(c, c.orders.Encode(o))
	testutil.Check(c, c.answers.Decode(&answer))
	return answer
}

func (c *child) offer(path int, size, allocationBytes int64) offer {
	return c.ask(order{offer{Path: path, Description: memory.Description{Size: size}}, allocationBytes, 0})
}

// childTB lets the child use the tests' helpers. It cleans nothing up.
type childTB struct{ testing.TB }

func (childTB) Helper()                           {}
func (childTB) Cleanup(func())                    {}
func (childTB) Context() context.Context          { return context.Background() }
func (childTB) Fatal(args ...any)                 { log.Fatal(args...) }
func (childTB) Fatalf(format string, args ...any) { log.Fatalf(format, args...) }

func obey() {
	a, orders, answers := newAgent(childTB{}), gob.NewDecoder(os.Stdin), gob.NewEncoder(os.Stdout)
	var rest device.Memory
	for {
		var o order
		if orders.Decode(&o) != nil {
			return
		}
		answer := o.Offer
		switch size := o.Offer.Size; {
		case o.Offer.Ticket != nil:
			a.attach(o.Offer)
		case o.Offer.Path == byShm:
			area := a.area("shared", size)
			area.Access = cmp.Or(o.Offer.Access, readWrite)
			_, answer = a.grant(byShm, area)
		default:
			if rest.Size() < size {
				rest = a.area("cuda/local", o.AllocationBytes).Memory
			}
			_, answer = a.grant(byIPC, newArea(memory.Device, memory.Backing{Memory: testutil.Must(rest.Slice(0, size))(a)}, size))
			rest = testutil.Must(rest.Slice(size, rest.Size()-size))(a)
		}
		if o.User != 0 {
			testutil.Check(a, syscall.Setuid(o.User))
		}
		testutil.Check(a, answers.Encode(answer))
	}
}
