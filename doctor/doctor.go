// Package doctor checks whether a host is fit for a cache, and gives a remedy for what is not.
//
// It contacts only the server, the peers, the etcd and the bucket that its options name, and leaves no file or object behind.
package doctor

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/userpath"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/peers"
	"github.com/telpher-io/telpher/kvcache/s3"
)

const defaultTimeout = 20 * time.Second

// Options say what the cache is to be. With the zero value, only the host and its engines are checked.
type Options struct {
	// Cache has the sizes, the directories and the key file. Its Server, if set, is a running one to ask, and may go with the rest.
	// Its Backends are not looked at: give S3 and Peers.
	Cache kvcache.Options
	S3    *s3.Options
	Peers *peers.Options
	// Devices are those that have to work, as device.Open takes them. The default is every GPU.
	Devices []string
	// Python is the interpreter of the engine's environment. The default is python3, if there is one.
	Python string
	// Timeout is how long one check may take before it fails. The default is 20 seconds.
	Timeout time.Duration
}

// A Report has the checks in the order in which they ran.
type Report struct {
	Checks []Check `json:"checks"`
}

// A Check is one finding.
type Check struct {
	// Name is a kind, such as "memory", or a kind, a space and what it is of, such as "drive /mnt/kv".
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
	// Remedy is empty if the check has passed.
	Remedy string `json:"remedy,omitempty"`
}

// Failed returns the checks that have not passed.
func (r Report) Failed() (failed []Check) {
	for _, check := range r.Checks {
		if !check.OK {
			failed = append(failed, check)
		}
	}
	return failed
}

func pass(format string, args ...any) Check {
	return Check{OK: true, Detail: fmt.Sprintf(format, args...)}
}

func fail(remedy, format string, args ...any) Check {
	return Check{Detail: fmt.Sprintf(format, args...), Remedy: remedy}
}

// A probe is a check that has yet to run.
type probe struct {
	name string
	run  func(context.Context) Check
}

// An examination is one Run.
type examination struct {
	Options
	ctx  context.Context
	host host
	keys *seal.Keys
	// socket is Cache.Server, for people to read.
	socket string
	Report
}

// Run checks the host. It fails only for a malformed path, or if ctx ends.
//
// Measuring takes about a second for each GPU and directory, and competes with whatever uses them.
func Run(ctx context.Context, opts Options) (Report, error) { return run(ctx, opts, machine()) }

func run(ctx context.Context, opts Options, h host) (Report, error) {
	e := &examination{Options: opts, ctx: ctx, host: h}
	e.Timeout = cmp.Or(max(e.Timeout, 0), defaultTimeout)
	if err := e.expandPaths(); err != nil {
		return Report{}, err
	}
	e.check("kernel", checkKernel)
	running := e.Cache.Server != "" && e.check("server", e.checkServer)
	e.check("memory", func(context.Context) Check { return e.checkMemory(running) })
	e.check("limits", e.checkLimits)
	e.checkDevices()
	e.check("engines", e.checkEngines)
	keysKnown := e.Cache.KeyFile == "" || e.check("keys", e.checkKeyFile)
	e.checkDirs(keysKnown)
	if e.Peers != nil {
		e.checkPeers()
	}
	if e.S3 != nil {
		e.checkBucket(keysKnown)
	}
	return e.Report, context.Cause(ctx)
}

func (e *examination) expandPaths() (err error) {
	expand := func(path string, read func(string) (string, error)) string {
		expanded, cause := read(path)
		if path == "" {
			return ""
		} else if cause != nil && err == nil {
			err = fmt.Errorf("%w: %q is not a path: %w", kvcache.ErrInvalid, path, cause)
		}
		return expanded
	}
	c, dirs := &e.Cache, e.Cache.Dirs
	c.Dirs, c.SharedDir = nil, expand(c.SharedDir, userpath.ExpandDir)
	for _, dir := range dirs {
		c.Dirs = append(c.Dirs, expand(dir, userpath.ExpandDir))
	}
	c.KeyFile = expand(c.KeyFile, userpath.Expand)
	e.socket = expand(c.Server, userpath.Expand)
	return err
}

// check runs one, and reports whether it has passed.
func (e *examination) check(name string, run func(context.Context) Check) bool {
	return e.checkAtOnce(probe{name, run})
}

// checkAtOnce leaves a probe behind that is stuck in a driver or on a mount. So only one that has passed may have changed e.
func (e *examination) checkAtOnce(probes ...probe) (ok bool) {
	if e.ctx.Err() != nil {
		return false
	}
	ctx, cancel := context.WithTimeout(e.ctx, e.Timeout)
	defer cancel()
	results := make([]chan Check, len(probes))
	for i, p := range probes {
		results[i] = make(chan Check, 1)
		go func() { results[i] <- p.run(ctx) }()
	}
	ok = true
	for i, p := range probes {
		check := fail("Find out what hangs: see the kernel's log, or the network to that host.", "no answer within %v", e.Timeout)
		select {
		case check = <-results[i]:
		case <-ctx.Done():
			if len(results[i]) > 0 {
				check = <-results[i]
			}
		}
		check.Name, ok = p.name, ok && check.OK
		e.Checks = append(e.Checks, check)
	}
	return ok
}

// gigabytesPerSecond counts in 10^9.
func gigabytesPerSecond(bytes int64, took time.Duration) float64 {
	return float64(bytes) / float64(max(took.Nanoseconds(), 1))
}
