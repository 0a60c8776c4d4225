package mapped

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	brief = 30 * time.Millisecond
	ample = 20 * time.Second
)

func TestSharedMemoryOfAnotherProcess(t *testing.T) {
	const size = 1<<20 + 1
	a := newAgent(t)
	remote := a.attach(startChild(t).offer(byShm, size, size))
	a.checkAtomics(remote)
	a.matchModel([]*memory.Area{a.area("bytes", size)}, []transport.Remote{remote}, 1, 100)
}

func TestRegionsWithinOneGPUAllocationOfAnotherProcess(t *testing.T) {
	const size = 1<<20 + 3
	devicetest.Open(t, "cuda")
	a, other, peer := newAgent(t), newAgent(t), startChild(t)
	first := other.attach(peer.offer(byIPC, size, 4*size))
	remotes := []transport.Remote{a.attach(peer.offer(byIPC, size, 0)), a.attach(peer.offer(byIPC, size, 0))}
	if gap := remotes[1].Mapped().Memory.Address() - first.Mapped().Memory.Address(); gap != 2*size {
		t.Errorf("the third region lies %d bytes after the first", gap)
	}
	other.checkAtomics(first)
	first.Close()
	testutil.Check(t, other.paths[byIPC].Close())
	var locals []*memory.Area
	for _, kind := range withGPU {
		locals = append(locals, a.area(kind, size))
	}
	a.matchModel(locals, remotes, 1, 4, 3000)
}

func TestWithdrawWaitsForAStoppedPeerAndNotForADeadOne(t *testing.T) {
	for kind, path := range map[string]int{"shared": byShm, "cuda/local": byIPC} {
		t.Run(kind, func(t *testing.T) {
			a := newAgent(t)
			grant, o := a.grant(path, a.area(kind, 4096))
			peer := startChild(t)
			peer.ask(order{Offer: o})
			testutil.Check(t, peer.cmd.Process.Signal(unix.SIGSTOP))
			testutil.WantError(t, grant.Withdraw(testutil.Within(t, brief), false), context.DeadlineExceeded, "still has the region mapped")
			testutil.Check(t, peer.cmd.Process.Kill())
			killed := time.Now()
			testutil.Check(t, grant.Withdraw(testutil.Within(t, ample), false))
			t.Logf("withdrawn %v after the kill", time.Since(killed))
		})
	}
}

func TestATicketWorksOnceAndUntilItIsWithdrawn(t *testing.T) {
	for _, path := range []int{byProcess, byShm} {
		a, b := newAgent(t), newAgent(t)
		area := a.area("shared", 4096)
		grant, o := a.grant(path, area)
		remote := b.attach(o)
		if remote.Mapped().Bytes[9] = 7; area.Bytes[9] != 7 {
			t.Error("the remote is not the area")
		}
		_, err := b.tryAttach(o)
		testutil.WantError(t, err, fault.ErrNoPath, "")
		testutil.WantError(t, grant.Withdraw(testutil.Within(t, brief), false), context.DeadlineExceeded, "")
		remote.Close()
		testutil.Check(t, grant.Withdraw(testutil.Within(t, ample), false))

		grant, o = a.grant(path, area)
		testutil.Check(t, grant.Withdraw(testutil.Within(t, 0), false))
		_, err = b.tryAttach(o)
		testutil.WantError(t, err, fault.ErrNoPath, "")
	}
}

func TestAReadOnlyRegionCannotBeMadeWritable(t *testing.T) {
	a := newAgent(t)
	area := a.area("shared", 4096)
	area.Access = memory.Read
	_, o := a.grant(byShm, area)
	if err := unix.Mprotect(a.attach(o).Mapped().Bytes, unix.PROT_READ|unix.PROT_WRITE); !errors.Is(err, unix.EACCES) {
		t.Errorf("mprotect: %v", err)
	}
	_, o = a.grant(byShm, area)
	o.Access = readWrite
	_, err := a.tryAttach(o)
	testutil.WantError(t, err, fault.ErrNoPath, "permission denied")
}

// The ticket is redeemed by hand, since the peer's own code must have no say.
func TestOnlyItsOwnUserGetsMoreThanARegion(t *testing.T) {
	if os.Geteuid() != 0 {
		testutil.Need(t, "root", errors.New("only root can run a peer as another user"))
	}
	for name, path := range map[string]int{"write-only": byShm, "cuda": byIPC} {
		t.Run(name, func(t *testing.T) {
			if path == byIPC {
				devicetest.Open(t, "cuda")
			}
			for user, given := range map[int]bool{0: true, 12345: false} {
				wanted := offer{Path: path, Description: memory.Description{Size: 4096, Access: memory.Write}}
				ticket := startChild(t).ask(order{Offer: wanted, AllocationBytes: 4096, User: user}).Ticket
				s := slip{secret(ticket), secret(ticket[16:]), secret(ticket[32:])}
				conn := testutil.Must(net.DialUnix("unixpacket", nil, deskAddress(s.desk)))(t)
				defer conn.Close()
				got, err := s.redeem(conn)
				if got.close(); given {
					testutil.Check(t, err)
				} else {
					testutil.WantFailure(t, err, "another user")
				}
			}
		})
	}
}

func TestWrongTicketsSayWhy(t *testing.T) {
	a := newAgent(t)
	area := a.area("shared", 4096)
	for text, spoil := range map[string]func(*offer){
		"another host":    func(o *offer) { o.Ticket[0]++ },
		"did not hand":    func(o *offer) { o.Ticket[16]++ },
		"another process": func(o *offer) { o.Ticket[32]++ },
		"47 bytes":        func(o *offer) { o.Ticket = o.Ticket[1:] },
		"of 4097 bytes":   func(o *offer) { o.Size++ },
	} {
		grant, o := a.grant(byShm, area)
		spoil(&o)
		_, err := a.tryAttach(o)
		testutil.WantError(t, err, fault.ErrNoPath, text)
		testutil.Check(t, grant.Withdraw(testutil.Within(t, ample), false))
	}
}

func TestMemoryThatAPathCannotShareSaysWhy(t *testing.T) {
	for _, c := range []struct {
		path       int
		kind, text string
	}{
		{byShm, "bytes", "that its agent allocated"},
		{byIPC, "shared", "not in a GPU's memory"},
		{byIPC, "opencl/local", "device memory of opencl:0"},
		{byIPC, "cuda/managed", "managed memory of cuda:0"},
	} {
		t.Run(c.kind, func(t *testing.T) {
			a := newAgent(t)
			_, err := a.paths[c.path].Grant(t.Context(), nil, a.area(c.kind, 4096))
			testutil.WantError(t, err, fault.ErrNoPath, c.text)
		})
	}
}

func TestSilentStrangersAreBoundedAndDoNotLast(t *testing.T) {
	a := newAgent(t)
	_, o := a.grant(byShm, a.area("shared", 4096))
	address := deskAddress(secret(o.Ticket))
	var strangers []*net.UnixConn
	for range maxStrangers + 1 {
		strangers = append(strangers, testutil.Must(net.DialUnix(address.Net, nil, address))(t))
		defer strangers[len(strangers)-1].Close()
	}
	// The one beyond the limit is turned away at once, and the others when they say something wrong.
	for i, conn := range slices.Backward(strangers) {
		if i < maxStrangers {
			testutil.Must(conn.Write([]byte("junk")))(t)
		}
		testutil.Check(t, conn.SetReadDeadline(time.Now().Add(tokenTime/2)))
		if n, err := conn.Read(make([]byte, 1)); n > 0 || errors.Is(err, os.ErrDeadlineExceeded) {
			t.Fatalf("stranger %d read %d bytes: %v", i, n, err)
		}
	}
	a.attach(o)
}

func TestAttachEndsWithItsContextWhenThePeerIsStopped(t *testing.T) {
	a, peer := newAgent(t), startChild(t)
	o := peer.offer(byShm, 4096, 4096)
	testutil.Check(t, peer.cmd.Process.Signal(unix.SIGSTOP))
	testutil.Must(unix.Wait4(peer.cmd.Process.Pid, nil, unix.WUNTRACED, nil))(t)
	_, err := a.paths[byShm].Link(nil).Attach(testutil.Within(t, brief), o.Description, o.Ticket)
	testutil.WantError(t, err, context.DeadlineExceeded, "")
}
