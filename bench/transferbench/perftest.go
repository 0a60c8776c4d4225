package transferbench

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/bench"
)

const perftestTimeout = time.Minute

// perftest runs ucx_perftest at a shape. That listens on every interface, so it gets a network namespace of its own.
func (s *suite) perftest(sh shape, direction int, settings ...string) (micros float64, err error) {
	test := [...]string{put: "ucp_put_bw", get: "ucp_get"}[direction]
	// About as long as our own rounds, at a few GB/s or tens of microseconds.
	iterations := max(4, min(int64(s.round)*8/sh.size, int64(s.round/(10*time.Microsecond))))
	cmd := bench.Child(s.ctx, s.Progress, s.Command, "bench", "transfer-perftest", s.Perftest, "--", "-t", test, "-s", fmt.Sprint(sh.size), "-O", fmt.Sprint(sh.inFlight),
		"-n", fmt.Sprint(iterations), "-w", fmt.Sprint(iterations/4), "-f", "-v")
	cmd.Env = append(os.Environ(), settings...)
	cmd.SysProcAttr.Cloneflags = syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET
	cmd.SysProcAttr.UidMappings = []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}}
	out, err := cmd.Output()
	if err != nil {
		return 0, fmt.Errorf("run %s in a network namespace: %w", s.Perftest, err)
	}
	// The last two lines are a heading and its figures.
	if lines := strings.Fields(string(out)); len(lines) >= 2 {
		names, values := strings.Split(lines[len(lines)-2], ","), strings.Split(lines[len(lines)-1], ",")
		if column := slices.Index(names, "overall_lat"); column >= 0 && column < len(values) {
			return strconv.ParseFloat(values[column], 64)
		}
	}
	return 0, fmt.Errorf("%s printed no overall_lat: %q", s.Perftest, out)
}

// Perftest runs the server and the client of ucx_perftest over TCP, in a network namespace that is still empty.
func Perftest(ctx context.Context, program string, args []string, out io.Writer) error {
	if err := raiseLoopback(); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, perftestTimeout)
	defer cancel()
	command := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(ctx, program, args...)
		cmd.Env, cmd.Stderr, cmd.SysProcAttr = append(os.Environ(), "UCX_TLS=tcp"), os.Stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		return cmd
	}
	server := command()
	if err := server.Start(); err != nil {
		return err
	}
	for ctx.Err() == nil && !anyListener() {
		time.Sleep(5 * time.Millisecond)
	}
	client := command(append([]string{"127.0.0.1"}, args...)...)
	client.Stdout = out
	if err := client.Run(); err != nil {
		return err
	}
	return server.Wait()
}

func anyListener() bool {
	sockets, _ := os.ReadFile("/proc/self/net/tcp")
	return strings.Contains(string(sockets), " 0A ")
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	request, err := unix.NewIfreq("lo")
	if err == nil {
		request.SetUint16(unix.IFF_UP | unix.IFF_LOOPBACK)
		err = unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
	}
	return cmp.Or(err, unix.Close(socket))
}
