package sim

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

const (
	KiB = 1 << 10
	MiB = 1 << 20
	// stall is the owner's real patience with I/O, which costs nothing to outwait here.
	stall      = 10 * time.Second
	chunkBytes = 64 * KiB
	// promptly is how much later another client's load or store may start, whatever one client does.
	promptly = 100 * time.Millisecond
)

// A scene is a world with a script. All the checks of a storm apply to it too.
type scene struct {
	*testing.T
	*world
}

func play(t *testing.T, script func(s scene)) { playSeed(t, 1, script) }

func playSeed(t *testing.T, seed uint64, script func(s scene)) {
	s := scene{t, newWorld(seed)}
	if *traceFlag {
		s.trace = os.Stdout
	}
	testutil.Check(t, s.play(func() { script(s) }))
}

func newDisk() *vfs.Disk { return vfs.NewDisk(largeDiskBytes, false) }

// A site is a host in a scene, and one of its clients.
type site struct {
	*testing.T
	*host
	client *client
}

// site returns one whose owner has not started.
func (s scene) site(config owner.Config, disks ...*vfs.Disk) site {
	config.RAMBytes, config.Policy = cmp.Or(config.RAMBytes, 8*MiB), cmp.Or(config.Policy, "lru")
	h := s.addHost(config, disks...)
	return site{s.T, h, h.addClient()}
}

func (s scene) open(config owner.Config, disks ...*vfs.Disk) site {
	return s.site(config, disks...).reopen()
}

// reopen starts the owner afresh, so that the arena is cold.
func (s site) reopen() site {
	s.Helper()
	s.stop()
	testutil.Check(s, s.start())
	s.sleep(time.Millisecond)
	return s
}

// neighbour returns another client of the same host.
func (s site) neighbour() site { return site{s.T, s.host, s.addClient()} }

func chunks(name, count int) prompt { return sized(name, count, chunkBytes) }

func sized(name, count int, partBytes int64) prompt {
	return prompt{ranks: 1, name: name, chunks: count, partBytes: partBytes}
}

func (s site) try(j job) (items []*item) {
	s.in(s.client.process, func() { items = s.client.do(j) })
	return items
}

// begin starts a job, and does not wait for it.
func (s site) begin(j job) (result func() []*item) {
	var items []*item
	done := s.fork(s.client.process, func() { items = s.client.do(j) })
	return func() []*item {
		s.join(done)
		return items
	}
}

func (s site) store(p prompt) {
	s.Helper()
	testutil.Check(s, firstError(s.try(job{store: true, wait: true, parts: p.parts()})))
}

func (s site) load(p prompt, from proto.Tier) {
	s.Helper()
	for _, it := range s.try(job{parts: p.parts()}) {
		testutil.Check(s, it.err)
		testutil.Equal(s, "the tier of a load", it.tier, from)
	}
}

func (s site) flush() (err error) {
	s.in(s.client.process, func() { err = s.client.flush() })
	return err
}

func (s site) keep(p prompt) {
	s.Helper()
	s.store(p)
	testutil.Check(s, s.flush())
}

// lookup spells the tiers of the hits: r for RAM, d for disk, p for peer, s for shared or S3, n for none.
func (s site) lookup(q proto.Query) (letters string) {
	s.Helper()
	s.in(s.client.process, func() {
		tiers, err := s.client.lookup(q)
		testutil.Check(s, err)
		for _, t := range tiers {
			letters += t.String()[:1]
		}
	})
	return letters
}

// tiers tells where each chunk is, without using it.
func (s site) tiers(p prompt) string {
	q := p.query()
	q.Each, q.Peek = true, true
	return s.lookup(q)
}

func (s site) hold(p prompt) string {
	q := p.query()
	q.Each, q.HoldFor = true, time.Hour
	return s.lookup(q)
}

func (s site) stats() proto.Stats { return s.run.owner.Stats() }

func (s site) logged(words string) bool {
	return slices.ContainsFunc(s.run.log.lines, func(line string) bool { return strings.Contains(line, words) })
}

// soon waits for what has to happen within a bound.
func (s site) soon(bound time.Duration, what string, happened func() bool) {
	s.within(bound, what, func() error {
		if happened() {
			return nil
		}
		return fmt.Errorf("%+v", s.stats())
	})
}

// block holds the calls that match until release is called. blocked counts them.
func (s site) block(matches func(*vfs.Call) bool) (blocked *int, release func()) {
	blocked = new(int)
	s.intercept = func(p *process, c *vfs.Call) error {
		if matches(c) {
			for *blocked++; s.intercept != nil; {
				p.sleep(10 * time.Millisecond)
			}
		}
		return nil
	}
	return blocked, func() { s.intercept = nil }
}

// fail fails the calls that match.
func (s site) fail(err error, matches func(*vfs.Call) bool) {
	s.intercept = func(_ *process, c *vfs.Call) error {
		if matches(c) {
			return err
		}
		return nil
	}
}

// calls matches those of one kind, or with "" of any, whose paths have some text.
func calls(op vfs.Op, inPath string) func(*vfs.Call) bool {
	return func(c *vfs.Call) bool { return (op == "" || c.Op == op) && strings.Contains(c.Path, inPath) }
}

func chunkFiles(disk *vfs.Disk) []string {
	return slices.DeleteFunc(disk.Files(), func(path string) bool { return !strings.HasSuffix(path, ".kv") })
}

// wantPrompt fails unless a job succeeds, and none of its parts has waited long.
func wantPrompt(t testing.TB, what string, items []*item) {
	t.Helper()
	for _, it := range items {
		if it.err != nil || it.waited > promptly {
			t.Fatalf("%s: a part has waited %v, and ended with %v", what, it.waited, it.err)
		}
	}
}
