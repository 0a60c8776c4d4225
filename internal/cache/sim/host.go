package sim

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A host is a machine: its drives and its clients, and one run of an owner after another.
type host struct {
	*world
	name   string
	config owner.Config
	// peers and uploads give its owners those backends.
	peers, uploads bool
	system         *vfs.Mem
	root           *vfs.Disk
	mounts         []*mount
	// wallSkew is how wrong the clock is that dates its files.
	wallSkew time.Duration
	// latency is the most that a call to a file system takes.
	latency time.Duration
	// intercept, if set, sees each such call first, and may block or fail it.
	intercept func(*process, *vfs.Call) error
	network   link
	// chaos has the Spell and Rarity of its drives' faults, which strike while stormy is set.
	chaos  chaos.Options
	stormy bool

	// run is nil while no owner serves.
	run     *run
	clients []*client
	below   vfs.DiskUsage
	// segmentBytes, unless 0, cuts its arenas up. predecessor is what its next owner is to inherit, and predecessorsRun who left it.
	segmentBytes    int64
	predecessor     *owner.Legacy
	predecessorsRun *run
	// stale says that an earlier release has left Telpher's folders below the mounts.
	stale bool
}

// A mount is a disk's place on a host.
type mount struct {
	path string
	disk *vfs.Disk
	// own is set for one of the host's directories.
	own, away bool
}

func (m *mount) dir() string { return m.path + "/kv" }

const usualLatency = 200 * time.Microsecond

// addHost gives the host a directory on each of the disks, and the shared directory if config has a capacity for it.
func (w *world) addHost(config owner.Config, disks ...*vfs.Disk) *host {
	h := &host{world: w, name: fmt.Sprint("host ", len(w.hosts)), config: config, root: vfs.NewDisk(largeDiskBytes, false), latency: usualLatency}
	h.system = vfs.NewMem(h.root, func() time.Time { return epoch.Add(w.now + h.wallSkew) })
	h.mounts = []*mount{{path: sharedMount, disk: w.shared}, {path: bucketMount, disk: w.bucket}}
	if config.SharedCapacityBytes != 0 {
		h.config.SharedDir = h.mounts[0].dir()
	}
	for i, disk := range disks {
		m := &mount{path: fmt.Sprint("/mnt/", i), disk: disk, own: true}
		h.mounts, h.config.Dirs = append(h.mounts, m), append(h.config.Dirs, m.dir())
	}
	h.makeBelow(func(m *mount) []string { return []string{m.path} })
	w.hosts = append(w.hosts, h)
	return h
}

// makeBelow makes folders on the root disk, where the mounts cover them.
func (h *host) makeBelow(folders func(*mount) []string) {
	for _, m := range h.mounts {
		h.system.Unmount(m.disk)
		for _, path := range folders(m) {
			_ = h.system.MakeDir(path) // The disk is large.
		}
		h.system.Mount(m.path, m.disk)
	}
	h.below = h.root.Usage()
}

func (h *host) leaveStaleFolders() {
	h.stale = true
	h.makeBelow(func(m *mount) (folders []string) {
		for _, name := range append(strings.Split("0123456789abcdef", ""), "owners") {
			folders = append(folders, m.dir()+"/telpher-v1/"+name)
		}
		return folders
	})
}

func (h *host) setAway(m *mount, away bool) {
	if away && !m.away {
		h.system.Unmount(m.disk)
	} else if m.away && !away {
		h.system.Mount(m.path, m.disk)
	}
	m.away = away
}

// mend ends all that is wrong with the host itself.
func (h *host) mend() {
	h.stormy, h.latency, h.intercept, h.network = false, usualLatency, nil, link{}
	for _, m := range h.mounts {
		h.setAway(m, false)
	}
	if h.run != nil {
		h.run.chaos.SetActive(false)
		h.run.proceed()
	}
}

// diskBytes returns what the host's own directories take.
func (h *host) diskBytes() (total int64) {
	for _, m := range h.mounts {
		if m.own {
			total += m.disk.Usage().Bytes
		}
	}
	return total
}

// A run is one process of an owner.
type run struct {
	*process
	host    *host
	owner   *owner.Owner
	arena   *arena.Arena
	chaos   *chaos.System
	log     runLog
	auditor *owner.Auditor
	witness *witness
	// lender is nil without peers.
	lender tier.Host
	// A run that is dead goes on until it has wound itself up, but reaches nothing any more.
	dead        bool
	unlocks     []func()
	connections []*connection
	// touching has for each page of the arena how many clients read it, or -1 if one writes it.
	touching []int
	// capKept is set once the directories have been indexed, and seen within their cap.
	capKept bool
}

// start opens an owner, and returns its refusal.
func (h *host) start() (err error) {
	r := &run{process: &process{kernel: h.kernel}, host: h}
	r.log.run, r.touching = r, make([]int, h.config.RAMBytes/proto.PageBytes)
	options := h.chaos
	options.FS, options.Scheduler, options.Seed = lockKeeper{vfs.Faulty{FS: h.system, Intercept: r.intercept}, r}, r.process, h.random.Uint64()
	for _, m := range h.mounts {
		options.Dirs = append(options.Dirs, m.path)
	}
	r.chaos = chaos.New(options)
	r.chaos.SetActive(h.stormy)
	config := h.config
	config.Scheduler, config.FS, config.Predecessor, config.Log = r.process, r.chaos, h.predecessor, slog.New(&r.log)
	if h.predecessor == nil {
		config.Arena = arena.OnHeapIn(config.RAMBytes, cmp.Or(h.segmentBytes, config.RAMBytes))
	}
	config.Backends = slices.Concat(config.Backends, r.backends())
	if h.in(r.process, func() { r.owner, err = owner.Open(context.Background(), config) }); err != nil || h.failure != nil {
		r.die()
		return err
	}
	r.witness = newWitness(r)
	if r.arena = r.witness.session.Arena(); h.predecessor != nil {
		r.inherit()
	}
	h.run, r.auditor = r, owner.NewAuditor(r.owner)
	return nil
}

func (r *run) intercept(c *vfs.Call) error {
	h := r.host
	if h.intercept != nil && !r.dead {
		if err := h.intercept(r.process, c); err != nil {
			return err
		}
	}
	if !r.dead && (h.latency > usualLatency || r.oneIn(2)) {
		r.sleep(r.upTo(h.latency))
	}
	if r.dead {
		return unix.EIO
	}
	return c.Do()
}

// A lockKeeper lets a run's locks end with it.
type lockKeeper struct {
	vfs.FS
	run *run
}

func (l lockKeeper) LockDir(dir string, exclusive bool) (func(), error) {
	unlock, err := l.FS.LockDir(dir, exclusive)
	if err == nil {
		l.run.unlocks = append(l.run.unlocks, unlock)
	}
	return unlock, err
}

func (r *run) hangUp() {
	for _, c := range slices.Clone(r.connections) {
		c.hangUp()
	}
	if r.witness != nil {
		r.witness.leave()
	}
}

func (r *run) die() {
	r.dead = true
	for _, unlock := range r.unlocks {
		unlock()
	}
	for fault, count := range r.chaos.Counts() {
		r.host.faults[string(fault)] += int64(count)
	}
	r.chaos.SetActive(false)
	r.proceed()
}

// kill is SIGKILL for the host's owner.
func (h *host) kill() {
	r := h.run
	if r == nil {
		return
	}
	h.run = nil
	r.die()
	r.hangUp()
	r.Go(func() {
		ended, end := context.WithCancel(context.Background())
		end()
		_ = r.owner.Close(ended) // It reports the writes that the kill has cost.
	})
}

// stop is SIGTERM.
func (h *host) stop() {
	r := h.run
	if r == nil {
		return
	}
	h.run = nil
	r.proceed()
	r.hangUp()
	h.in(r.process, func() {
		ctx, cancel := r.WithTimeout(context.Background(), 25*time.Second)
		defer cancel()
		if err := r.owner.Close(ctx); err != nil {
			h.tracef("%s: closing: %v", h.name, err)
		}
	})
	r.die()
}

// A runLog is a slog.Handler that keeps what the checks and the scripts want to know.
type runLog struct {
	run *run
	// lines has what was logged at Info and above.
	lines []string
	// indexed has the directories that have been.
	indexed map[string]bool
	// lossAt is the last step in which the owner has said that a chunk cannot stay.
	lossAt int64
}

func (l *runLog) Enabled(context.Context, slog.Level) bool { return true }
func (l *runLog) WithAttrs([]slog.Attr) slog.Handler       { return l }
func (l *runLog) WithGroup(string) slog.Handler            { return l }

func (l *runLog) Handle(_ context.Context, record slog.Record) error {
	line := record.Message
	if strings.Contains(line, " is down") || strings.Contains(line, "could not be loaded") || strings.Contains(line, "has to leave") {
		l.lossAt = l.run.steps
	}
	if dir, found := strings.CutSuffix(line, " is indexed"); found {
		if l.indexed == nil {
			l.indexed = map[string]bool{}
		}
		l.indexed[strings.TrimPrefix(dir, "directory ")] = true
	}
	if record.Level >= slog.LevelInfo && !l.run.dead {
		record.Attrs(func(a slog.Attr) bool { line += " " + a.String(); return true })
		l.lines = append(l.lines, line)
		l.run.host.tracef("%s: %s", l.run.host.name, line)
	}
	return nil
}
