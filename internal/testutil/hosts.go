package testutil

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// A Host is a network namespace with a loopback interface and one link. It reaches only the other hosts of its network.
// The namespaces have no names, and their bridge has one of its own. So the machine's network is not touched,
// and nothing outlives the test's processes, however they end.
type Host struct {
	// IP is the host's address on the link.
	IP string

	namespace *os.File
	bridge    *Host
	port      string
}

// NewHosts returns n hosts, at most 254, which last until the test ends. It needs root, iproute2 and nsenter, or skips the test.
func NewHosts(t testing.TB, n int) []*Host {
	t.Helper()
	bridge, err := newHost(t)
	if err == nil {
		err = bridge.ip("link add bridge0 type bridge", "link set bridge0 up")
	}
	Need(t, "netns", err)
	hosts := make([]*Host, n)
	for i := range hosts {
		if hosts[i], err = newHost(t); err == nil {
			err = hosts[i].join(bridge, i+1)
		}
		Need(t, "netns", err)
	}
	return hosts
}

func newHost(t testing.TB) (*Host, error) {
	h := &Host{}
	err := onOwnThread(func() (err error) {
		if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("make a network namespace: %w", err)
		}
		h.namespace, err = os.Open("/proc/thread-self/ns/net")
		return err
	})
	t.Cleanup(func() { h.namespace.Close() })
	return h, err
}

// onOwnThread runs f, which may change its thread's network namespace, and then changes it back.
func onOwnThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err == nil {
			defer home.Close()
			// A thread that cannot go home stays locked, and so ends with this goroutine.
			// That kills the peers that it once started, so one that lacked the privilege to leave has to live on.
			if err = f(); isCurrent(home) || unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
		}
		result <- err
	}()
	return <-result
}

func isCurrent(namespace *os.File) bool {
	wanted, err := namespace.Stat()
	current, currentErr := os.Stat("/proc/thread-self/ns/net")
	return err == nil && currentErr == nil && os.SameFile(wanted, current)
}

func (h *Host) join(bridge *Host, number int) error {
	h.IP, h.bridge, h.port = fmt.Sprintf("192.0.2.%d", number), bridge, fmt.Sprintf("port%d", number)
	return errors.Join(
		bridge.ip("link add "+h.port+" type veth peer name eth0 netns "+h.path(), "link set "+h.port+" master bridge0 up"),
		h.ip("link set lo up", "address add "+h.IP+"/24 dev eth0", "link set eth0 up"),
	)
}

func (h *Host) path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), h.namespace.Fd()) }

func (h *Host) ip(commands ...string) error {
	cmd := h.Enter(exec.Command("ip", "-batch", "-"))
	cmd.Stdin = strings.NewReader(strings.Join(commands, "\n") + "\n")
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("ip %q: %w: %s", commands, err, out)
	}
	return nil
}

// Enter makes cmd, which has not started, run on the host, and returns it. Its process is still the program itself.
func (h *Host) Enter(cmd *exec.Cmd) *exec.Cmd {
	enter := exec.Command("nsenter", append([]string{"--net=" + h.path(), cmd.Path}, cmd.Args[1:]...)...)
	cmd.Path, cmd.Args, cmd.Err = enter.Path, enter.Args, errors.Join(cmd.Err, enter.Err)
	return cmd
}

// Do runs f on the host. The sockets that f's own goroutine makes are the host's for good.
func (h *Host) Do(f func() error) error {
	return onOwnThread(func() error {
		if err := unix.Setns(int(h.namespace.Fd()), unix.CLONE_NEWNET); err != nil {
			return fmt.Errorf("enter the namespace of %s: %w", h.IP, err)
		}
		return f()
	})
}

// DialContext connects from the host to an IP address and a port. It suits http.Transport.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() (err error) {
		conn, err = new(net.Dialer).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Cut drops every packet to and from the host, as a failed switch does: no host is told.
func (h *Host) Cut(t testing.TB) { t.Helper(); h.setPort(t, "nomaster") }

// Mend undoes Cut.
func (h *Host) Mend(t testing.TB) { t.Helper(); h.setPort(t, "master bridge0") }

func (h *Host) setPort(t testing.TB, setting string) {
	t.Helper()
	if err := h.bridge.ip("link set " + h.port + " " + setting); err != nil {
		t.Fatal(err)
	}
}
