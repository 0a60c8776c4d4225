package sim

import (
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A fault is one that strikes a whole host, process, disk or link. Those of single calls are package chaos's.
type fault struct {
	name string
	// inject reports whether there was anything to strike.
	inject func(s *storm, h *host) bool
}

var faults = []fault{
	{"client stopped", func(s *storm, h *host) bool {
		c := pick(s.kernel, h.clients...)
		if c.stop(); c != h.clients[0] || s.oneIn(2) {
			s.later(c.proceed)
		}
		return true
	}},
	{"client killed", func(s *storm, h *host) bool { pick(s.kernel, h.clients...).kill(); return true }},
	{"client's socket closed", func(s *storm, h *host) bool { pick(s.kernel, h.clients...).disconnect(); return true }},
	// Copies are so short that a random moment seldom falls into one.
	{"client's socket closed in mid-copy", func(s *storm, h *host) bool {
		c := pick(s.kernel, h.clients...).connection
		if c != nil {
			c.lateCopy = s.upTo(s.stall / 2)
			s.later(func() { c.lateCopy = 0 })
		}
		return c != nil
	}},
	{"owner stopped", func(s *storm, h *host) bool {
		h.run.stop()
		s.later(h.run.proceed)
		return true
	}},
	{"owner killed", func(s *storm, h *host) bool { return s.restart(h, h.kill) }},
	{"owner restarted", func(s *storm, h *host) bool { return s.restart(h, h.stop) }},
	{"owner replaced", (*storm).replace},
	{"owner replaced in mid-copy", func(s *storm, h *host) bool {
		for _, c := range h.clients {
			if c.connection != nil {
				c.connection.lateCopy = s.upTo(s.stall)
				defer func(struck *connection) { struck.lateCopy = 0 }(c.connection)
			}
		}
		s.sleep(s.stall / 10)
		return s.replace(h)
	}},
	{"power cut", func(s *storm, h *host) bool { return s.restart(h, func() { s.cutPower(h) }) }},
	{"unmount", (*storm).unmount},
	{"disk filled by another", func(s *storm, h *host) bool {
		disk := pick(s.kernel, h.mounts...).disk
		disk.Resize(disk.Usage().Bytes + s.random.Int64N(s.scale<<17))
		s.later(func() { disk.Resize(largeDiskBytes) })
		return true
	}},
	{"slow disks", func(s *storm, h *host) bool {
		h.latency = usualLatency + s.upTo(s.stall/20)
		s.later(func() { h.latency = usualLatency })
		return true
	}},
	{"files removed by hand", (*storm).removeFiles},
	{"files turned into format 1", (*storm).ageFiles},
	{"records torn, removed or falsified", (*storm).spoilRecords},
	{"slow peer", func(s *storm, h *host) bool {
		h.network.latency = s.upTo(time.Second / 2)
		s.later(func() { h.network.latency = 0 })
		return h.peers
	}},
	{"peer cut off", func(s *storm, h *host) bool {
		h.network.cutUntil = s.now + s.upTo(2*s.stall)
		return h.peers
	}},
	{"clock leapt ahead", func(s *storm, h *host) bool { h.run.leap(s.upTo(3 * s.stall)); return true }},
	{"wall clock set", func(s *storm, h *host) bool { h.wallSkew = s.upTo(48*time.Hour) - 24*time.Hour; return true }},
}

// harass injects one fault after another into a host. It leaves an owner running.
func (s *storm) harass(h *host) {
	for s.sleep(s.upTo(s.stall / 2)); !s.calm && s.failure == nil; s.sleep(s.upTo(s.stall / 2)) {
		f := pick(s.kernel, faults...)
		if s.tracef("%s: %s", h.name, f.name); f.inject(s, h) {
			s.faults[f.name]++
		}
	}
}

// later ends a fault, mostly before the owner has given anything up, and sometimes after.
func (s *storm) later(end func()) {
	s.script.soon(s.upTo(pick(s.kernel, s.stall/10, s.stall/2, 2*s.stall)), end)
}

func (s *storm) restart(h *host, end func()) bool {
	if !s.oneIn(2) {
		return false // Runs have to last long enough to fill their tiers.
	}
	end()
	s.sleep(s.upTo(s.stall / 10))
	s.boot(h)
	return true
}

func (s *storm) cutPower(h *host) {
	h.kill()
	for _, c := range h.clients {
		c.kill()
	}
	for _, m := range h.mounts {
		if m.own {
			s.faults["file torn by a power cut"] += int64(m.disk.CutPower(s.random))
		}
	}
}

// unmount strikes only a disk that the owner has seen: it cannot know that any other is missing.
func (s *storm) unmount(h *host) bool {
	m := pick(s.kernel, h.mounts...)
	seen := h.run.log.indexed[m.dir()] || m.dir() == h.config.SharedDir && h.run.owner.Stats().Shared.Members > 0
	if seen {
		h.setAway(m, true)
		s.later(func() { h.setAway(m, false) })
	}
	return seen
}

func (s *storm) removeFiles(h *host) (removed bool) {
	m := pick(s.kernel, h.mounts...)
	for _, path := range m.disk.Files() {
		if !m.away && strings.HasSuffix(path, ".kv") && s.oneIn(4) {
			removed = h.system.Remove(m.path+path) == nil
		}
	}
	m.disk.Sync()
	return removed
}

// ageFiles makes each plain part on a host's disks the file that an earlier release would have written.
func (s *storm) ageFiles(h *host) (aged bool) {
	for _, m := range h.mounts {
		for _, path := range m.disk.Files() {
			if !m.away && strings.HasSuffix(path, ".kv") {
				aged = toFormat1(h.system, m.path+path) || aged
			}
		}
	}
	return aged
}

func toFormat1(system vfs.FS, path string) bool {
	file, err := system.Open(path, unix.O_RDWR)
	if err != nil {
		return false
	}
	defer file.Close()
	start := make([]byte, proto.PageBytes)
	_, _ = vfs.ReadFull(file, start, 0) // What is missing fails the checksum.
	header, err := format.Decode(start)
	if err != nil || header.Form.Codec != 0 || header.Part.Shelf.Tenant != (proto.Tenant{}) {
		return false
	}
	header.Format1 = true
	return vfs.WriteFull(file, header.Encode(), 0) == nil
}
