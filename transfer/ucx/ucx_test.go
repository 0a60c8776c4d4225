package ucx

import (
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

func withTargetHere(t *testing.T) (*rig, *agent) {
	t.Helper()
	target := newAgent(t, transfer.Options{})
	return newRig(t, newAgent(t, transfer.Options{}), target.Address(), target.region(t, 0).Key()), target
}

func listeners(t *testing.T) (addresses []netip.Addr) {
	t.Helper()
	for _, entry := range testutil.Must(os.ReadDir("/proc/self/fd"))(t) {
		fd := testutil.Must(strconv.Atoi(entry.Name()))(t)
		if listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listens == 0 {
			continue
		}
		switch address := testutil.Must(unix.Getsockname(fd))(t).(type) {
		case *unix.SockaddrInet4:
			addresses = append(addresses, netip.AddrFrom4(address.Addr))
		case *unix.SockaddrInet6:
			addresses = append(addresses, netip.AddrFrom16(address.Addr))
		}
	}
	return addresses
}

func TestAnAgentOnLoopbackListensNowhereElse(t *testing.T) {
	t.Setenv("UCX_NET_DEVICES", "all")
	withTargetHere(t)
	addresses := listeners(t)
	if len(addresses) < 4 {
		t.Errorf("found the listeners %v, want those of two agents and two workers", addresses)
	}
	for _, address := range addresses {
		if !address.IsLoopback() {
			t.Errorf("listening on %v", address)
		}
	}
}

func TestIdleWorkersSleep(t *testing.T) {
	r, _ := withTargetHere(t)
	testutil.Check(t, r.put(t.Context(), 0, 1<<20).Wait(t.Context()))
	used := func() time.Duration {
		var usage unix.Rusage
		testutil.Check(t, unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	// The collector may be at work in some rounds.
	testutil.Eventually(t, "two idle agents to use 3% of a core at most", func() bool {
		before := used()
		time.Sleep(100 * time.Millisecond)
		return used()-before <= 3*time.Millisecond
	})
	testutil.Check(t, r.get(t.Context(), 0, 1<<20).Wait(t.Context()))
}

func TestClosingGivesEveryDescriptorBack(t *testing.T) {
	var open []int
	for range 2 { // the first round starts what UCX keeps
		t.Run("round", func(t *testing.T) {
			r, _ := withTargetHere(t)
			testutil.Check(t, r.put(t.Context(), 0, 8).Wait(t.Context()))
		})
		open = append(open, len(testutil.Must(os.ReadDir("/proc/self/fd"))(t)))
	}
	if open[1] > open[0] {
		t.Errorf("open descriptors went from %d to %d", open[0], open[1])
	}
}

func TestAtomicsTakeTCPAndAgreeWithTheTargetsCPU(t *testing.T) {
	r, target := withTargetProcess(t)
	word := (*atomic.Uint64)(unsafe.Pointer(&target.memory[0]))
	var adds uint64
	for range 1000 {
		r.FetchAdd(t.Context(), r.key, 0, 1)
		adds++
	}
	flush := r.Flush(t.Context())
	for flushed := false; !flushed; adds++ {
		word.Add(1)
		select {
		case <-flush.Done():
			flushed = true
		default:
		}
	}
	testutil.Check(t, flush.Wait(t.Context()))
	swap := r.CompareAndSwap(t.Context(), r.key, 0, adds, 7)
	testutil.Check(t, swap.Wait(t.Context()))
	if swap.Value() != adds || word.Load() != 7 {
		t.Errorf("after %d additions the word held %d, and after the swap %d", adds, swap.Value(), word.Load())
	}
}

func TestAFileIsRefusedWithTheReason(t *testing.T) {
	r, target := withTargetHere(t)
	file := testutil.Must(os.Create(filepath.Join(t.TempDir(), "region")))(t)
	defer file.Close()
	testutil.Check(t, file.Truncate(8))
	for _, keys := range [][2]transfer.Key{
		{r.local.Key(), testutil.Must(target.RegisterFile(file, transfer.ReadWrite))(t).Key()},
		{testutil.Must(r.initiator.RegisterFile(file, transfer.ReadWrite))(t).Key(), r.key},
	} {
		if _, err := r.Route(t.Context(), keys[0], keys[1]); !errors.Is(err, transfer.ErrNoPath) || !strings.Contains(err.Error(), "cannot reach a file") {
			t.Errorf("got %v", err)
		}
	}
}

// Its address is only a number. A UCX that has found a GPU would take it for CUDA memory, and crash.
func TestOpenCLMemoryIsRefusedAsSuch(t *testing.T) {
	dev := devicetest.Open(t, "opencl")
	r, target := withTargetHere(t)
	for _, keys := range [][2]transfer.Key{
		{r.local.Key(), testutil.Must(target.AllocOn(t.Context(), dev, device.Local, 8, transfer.ReadWrite))(t).Key()},
		{testutil.Must(r.initiator.AllocOn(t.Context(), dev, device.Local, 8, transfer.ReadWrite))(t).Key(), r.key},
	} {
		if _, err := r.Route(t.Context(), keys[0], keys[1]); !errors.Is(err, transfer.ErrNoPath) || !strings.Contains(err.Error(), "OpenCL memory") {
			t.Errorf("got %v", err)
		}
	}
}

func TestBadOptionsAreNamed(t *testing.T) {
	newAgent(t, transfer.Options{})
	for named, c := range map[string]struct {
		Options
		want error
	}{
		`"lo,nonesuch"`: {Options{Devices: []string{"lo,nonesuch"}}, transfer.ErrInvalid},
		`""`:            {Options{Devices: []string{""}}, transfer.ErrInvalid},
		"/no/libucp.so": {Options{Library: "/no/libucp.so"}, transfer.ErrNoPath},
	} {
		_, err := transfer.NewAgent(transfer.Options{Transports: []transfer.Transport{New(c.Options)}})
		if !errors.Is(err, c.want) || !strings.Contains(err.Error(), named) {
			t.Errorf("%+v: got %v, want %v that names %s", c.Options, err, c.want, named)
		}
	}
}

func TestLoadingLeavesGoItsSignalsAndEnvironment(t *testing.T) {
	newAgent(t, transfer.Options{})
	if value, set := os.LookupEnv("UCX_MEMTYPE_CACHE"); set {
		t.Errorf("UCX_MEMTYPE_CACHE is left at %q", value)
	}
	defer func() {
		if recover() == nil {
			t.Error("no panic")
		}
	}()
	t.Log(*map[string]*int{}["nil"])
}
