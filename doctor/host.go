package doctor

import (
	"cmp"
	"context"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/sys/hostmem"
	"github.com/telpher-io/telpher/internal/units"
)

// leastOpenFiles is enough for about 190 clients.
const leastOpenFiles = 1024

// A host is what the checks learn of the machine, and what they expect of it. Tests replace it.
type host struct {
	root    fs.FS
	devices func() ([]device.Info, []device.Unavailable)
	limit   func(resource int) uint64
	// These are in GB/s: less than PCIe 3 gives a GPU that has all its lanes, and about what a SATA drive reads.
	leastBusRates  map[string]float64
	leastDriveRate float64
}

func machine() host {
	return host{root: os.DirFS("/"), devices: device.List, leastBusRates: map[string]float64{"cuda": 8}, leastDriveRate: 0.5, limit: func(resource int) uint64 {
		var limit unix.Rlimit
		_ = unix.Getrlimit(resource, &limit) // It fails only for an unknown resource.
		return limit.Cur
	}}
}

// read returns "" for a file that cannot be read.
func (h host) read(path string) string {
	text, _ := fs.ReadFile(h.root, path)
	return strings.TrimSpace(string(text))
}

// field returns the first word after "name:" in a file such as /proc/meminfo.
func (h host) field(path, name string) (word string) {
	_, rest, _ := strings.Cut("\n"+h.read(path), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &word) // It stays empty.
	return word
}

func checkKernel(context.Context) Check {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	release := unix.ByteSliceToString(name.Release[:])
	fd, err := unix.PidfdOpen(os.Getpid(), 0)
	if err == nil {
		unix.Close(fd)
		fd, err = unix.MemfdCreate("telpher", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	}
	if err != nil {
		return fail("Use Linux 5.3 or later, and a seccomp profile that allows both calls.", "Linux %s refuses pidfd_open or memfd_create: %v", release, err)
	}
	unix.Close(fd)
	return pass("Linux %s", release)
}

// checkMemory expects the RAM tier to be free, unless a server has taken it already.
func (e *examination) checkMemory(running bool) Check {
	limit := hostmem.Limit()
	ram := cmp.Or(e.Cache.RAMBytes, min(4<<30, limit/4))
	available, err := strconv.ParseInt(e.host.field("proc/meminfo", "MemAvailable"), 10, 64)
	if err := hostmem.Check(ram); err != nil {
		return fail("Give a smaller --ram, or raise the memory limit of the container or service.", "a RAM tier of %v", err)
	} else if running {
		return pass("the limit is %s, and the server has its RAM tier", units.Size(limit))
	}
	if err == nil && ram > available<<10 {
		return fail("Give a smaller --ram, or free memory. If a running server has it, name that with --socket.",
			"a RAM tier of %s is more than the %s that are available", units.Size(ram), units.Size(available<<10))
	}
	return pass("a RAM tier of %s fits the limit of %s", units.Size(ram), units.Size(limit))
}

func (e *examination) checkLimits(context.Context) Check {
	files, locked := e.host.limit(unix.RLIMIT_NOFILE), e.host.limit(unix.RLIMIT_MEMLOCK)
	if files < leastOpenFiles-1 { // Go keeps its limit one below the hard one.
		return fail("Raise `ulimit -Hn`, or LimitNOFILE, to 8192.", "%d open files, of which each client takes four", files)
	} else if e.Peers != nil && len(e.Peers.Agent.Transports) > 0 && locked != unix.RLIM_INFINITY {
		return fail("Set `ulimit -l unlimited`, or LimitMEMLOCK=infinity.", "%s of locked memory, where RDMA locks the whole RAM tier", units.Size(int64(locked)))
	}
	return pass("%d open files", files)
}

func (e *examination) checkKeyFile(context.Context) Check {
	keys, err := seal.Load(e.Cache.KeyFile)
	if err != nil {
		return fail("Mend it. Each line is a key from `openssl rand -hex 32`.", "%v", err)
	} else if info, err := os.Stat(e.Cache.KeyFile); err == nil && info.Mode().IsRegular() && info.Mode()&0o004 != 0 {
		return fail("Run chmod 600 on it.", "every user can read %s", e.Cache.KeyFile)
	}
	e.keys = keys
	return pass("new chunks get key %v, of %v", keys.Current(), keys.IDs())
}
