package mapped

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/internal/sys/nofork"
	"github.com/telpher-io/telpher/internal/sys/peercred"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	// Any local process can connect. At most maxStrangers that have shown no token are heard at once, each for tokenTime.
	maxStrangers = 256
	tokenTime    = 5 * time.Second
	acceptPause  = 10 * time.Millisecond
	// exitTime bounds the wait for a process to finish exiting after its socket has closed.
	exitTime = 2 * time.Second
)

// A secret is a random number that cannot be guessed.
type secret [16]byte

func newSecret() (s secret) {
	_, _ = rand.Read(s[:]) // never fails
	return s
}

// A slip is the ticket for one parcel. Whoever shows token at the desk gets the parcel, once,
// with proof that the desk is not another process that has taken over its name.
type slip struct{ desk, token, proof secret }

func deskAddress(name secret) *net.UnixAddr {
	return &net.UnixAddr{Net: "unixpacket", Name: fmt.Sprintf("@telpher-%x", name[:])}
}

// A parcel is what a peer needs to map an area.
type parcel struct {
	body []byte
	file *os.File // may be nil
	// excessive says that it gives more than the area's bytes and access, and so is for the agent's own user.
	excessive bool
}

func (p parcel) close() {
	if p.file != nil {
		p.file.Close()
	}
}

// A desk hands parcels to processes of this host over an abstract Unix socket, which needs no common
// pid or mount namespace. A peer keeps its connection until it has unmapped, so the connection's
// end proves that it cannot touch the area. The zero value listens from its first deposit.
type desk struct {
	// awaitsExit is for GPU memory: a dying process's kernels run on until its driver's descriptors have closed too.
	awaitsExit bool
	// trustsAll gives excessive parcels to other users too.
	trustsAll bool

	mu       sync.Mutex
	name     secret
	listener *net.UnixListener
	waiting  map[secret]*deposit // by token
	closing  context.Context
	stop     context.CancelFunc
	running  sync.WaitGroup
}

// A deposit is a transport.Grant.
type deposit struct {
	desk *desk
	slip
	parcel
	returned chan struct{}
}

// deposit takes the parcel over, also when it fails.
func (d *desk) deposit(p parcel) (transport.Grant, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	// Each mapping keeps a socket. They must not take the descriptors that TCP needs in their stead.
	err := fdlimit.Spare()
	if err == nil && d.listener == nil {
		err = d.open()
	}
	if err != nil {
		p.close()
		return nil, fault.Errorf(fault.ErrNoPath, "at the peer, %v", err)
	}
	kept := &deposit{desk: d, slip: slip{d.name, newSecret(), newSecret()}, parcel: p, returned: make(chan struct{})}
	d.waiting[kept.token] = kept
	return kept, nil
}

func (d *desk) open() (err error) {
	d.name = newSecret()
	address := deskAddress(d.name)
	if d.listener, err = net.ListenUnix(address.Net, address); err != nil {
		return err
	}
	nofork.Mark(d.listener)
	d.waiting = map[secret]*deposit{}
	d.closing, d.stop = context.WithCancel(context.Background())
	d.running.Go(d.accept)
	return nil
}

func (d *desk) accept() {
	strangers := make(chan struct{}, maxStrangers)
	for {
		conn, err := d.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause) // out of descriptors, for now
			continue
		}
		select {
		case strangers <- struct{}{}:
			d.running.Go(func() { d.serve(conn, strangers) })
		default:
			conn.Close()
		}
	}
}

func (d *desk) serve(conn *net.UnixConn, strangers <-chan struct{}) {
	nofork.Mark(conn)
	defer conn.Close()
	defer context.AfterFunc(d.closing, func() { conn.Close() })()
	var token secret
	_ = conn.SetReadDeadline(time.Now().Add(tokenTime)) // fails only once conn is closed
	_, _ = conn.Read(token[:])                          // what is missing stays zero, and matches nothing
	<-strangers
	kept := d.claim(token)
	if kept == nil {
		return
	}
	if kept.excessive && !d.trustsAll && !isSameUser(conn) {
		_, _ = conn.Write(otherUser) // the peer may be gone
		kept.end()
		return
	}
	_ = conn.SetReadDeadline(time.Time{})
	if kept.send(conn) == nil {
		said, _ := conn.Read(make([]byte, len(goodbye)))
		if d.closing.Err() != nil {
			return // which proves nothing
		}
		if said == 0 && d.awaitsExit {
			awaitExit(conn)
		}
	}
	close(kept.returned)
}

func isSameUser(conn *net.UnixConn) bool {
	peer, err := peercred.Of(conn)
	return err == nil && int(peer.Uid) == os.Geteuid()
}

// claim takes a deposit off the desk, and returns nil if it is not there.
func (d *desk) claim(token secret) *deposit {
	d.mu.Lock()
	defer d.mu.Unlock()
	kept := d.waiting[token]
	delete(d.waiting, token)
	return kept
}

// awaitExit waits for the process at the other end. Before Linux 6.5 there is
// no descriptor to poll, and it waits the whole of exitTime.
func awaitExit(conn *net.UnixConn) {
	process := -1
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			if pidfd, err := unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_PEERPIDFD); err == nil {
				process = pidfd
			}
		})
	}
	defer unix.Close(process)
	exited := []unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}
	for left := unix.NsecToTimespec(int64(exitTime)); ; {
		if _, err := unix.Ppoll(exited, &left, nil); !errors.Is(err, unix.EINTR) {
			return
		}
	}
}

func (d *desk) close() error {
	d.mu.Lock()
	listener := d.listener
	for _, kept := range d.waiting {
		kept.end()
	}
	clear(d.waiting)
	d.mu.Unlock()
	if listener == nil || d.closing.Err() != nil {
		return nil
	}
	d.stop()
	defer d.running.Wait()
	return listener.Close()
}

func (k *deposit) send(conn *net.UnixConn) error {
	defer k.close()
	var rights []byte
	if k.file != nil {
		rights = unix.UnixRights(int(k.file.Fd()))
	}
	_, _, err := conn.WriteMsgUnix(slices.Concat(k.proof[:], k.body), rights, nil)
	return err
}

// end is for a deposit that nobody collected.
func (k *deposit) end() {
	k.close()
	close(k.returned)
}

func (k *deposit) Ticket() []byte { return slices.Concat(k.slip.desk[:], k.token[:], k.proof[:]) }

// Withdraw trusts the socket alone, since a peer closes an IPC handle after it has confirmed.
func (k *deposit) Withdraw(ctx context.Context, _ bool) error {
	if k.desk.claim(k.token) != nil {
		k.end()
	}
	if err := await(ctx, k.returned); err != nil {
		return fmt.Errorf("a process of this host still has the region mapped: %w", err)
	}
	return nil
}
