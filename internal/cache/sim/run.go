package sim

import (
	"cmp"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// A Report tells what one run did.
type Report struct {
	// Faults counts those that were injected, by kind.
	Faults map[string]int64
	Steps  int64
	// CheckedBytes were loaded, and compared with what was stored.
	CheckedBytes int64
	// History is a hash of all steps, grants and events. It is the same for each run of a seed.
	History uint64
}

// A storm is a random world, with random clients and random faults.
type storm struct {
	*world
	// stall is the owners' patience with I/O, by which all else is timed, and scale multiplies all sizes.
	stall time.Duration
	scale int64
	// calm is set when the faults have ended.
	calm bool
	// fresh counts the prompts that were made to be new.
	fresh int
	// erased has the prompts of the tenants that have been forgotten everywhere.
	erased []prompt
}

// Run plays the world of a seed, and returns the first thing that went wrong. trace may be nil.
func Run(seed uint64, trace io.Writer) (Report, error) {
	s := &storm{world: newWorld(seed)}
	s.trace = trace
	s.populate()
	err := s.play(s.rage)
	return Report{s.faults, s.steps, s.checked, s.history}, err
}

func (s *storm) populate() {
	k := s.kernel
	s.stall, s.scale = pick(k, time.Second, time.Second, 10*time.Second), 1
	if s.oneIn(24) {
		s.scale = 16 // Files then have several pieces.
	}
	hosts, sharing, uploads := pick(k, 1, 1, 2, 3), s.oneIn(3), s.oneIn(4)
	for range hosts {
		config := owner.Config{
			RAMBytes: s.anyRAMBytes(), Policy: pick(k, policy.Names()...), Threads: pick(k, 1, 2, 4),
			Stall: s.stall, Socket: pick(k, "", "/run/socket"), MinFreeBytes: pick[int64](k, -1, 64<<10),
		}
		var disks []*vfs.Disk
		for range pick(k, 0, 1, 1, 1, 2, 3) {
			disks, config.CapacityBytes = append(disks, vfs.NewDisk(largeDiskBytes, s.oneIn(6))), config.CapacityBytes+s.scale<<20
		}
		if s.oneIn(12) {
			config.WriteBytesPerDay = 24 * s.scale << 22
		}
		if sharing {
			config.SharedCapacityBytes = s.scale << 20
		}
		s.addQuotas(&config)
		h := s.addHost(config, disks...)
		h.segmentBytes = s.scale << 16
		h.peers, h.uploads = hosts > 1, uploads
		h.chaos = chaos.Options{Spell: pick(k, s.stall/100, s.stall/100, s.stall/10, s.stall*6/5), Rarity: pick(k, 1, 1, 2, 8), Damage: pick(k, 1, 2, 4, 8)}
		if s.oneIn(3) {
			h.leaveStaleFolders()
		}
		for range 2 + s.random.IntN(3) {
			h.addClient()
		}
		s.tracef("%s: %+v, %+v", h.name, config, h.chaos)
	}
	if sharing {
		capacity := s.scale << 20
		s.sharedLimit = capacity + capacity/shared.SlackDivisor + int64(hosts)*2*format.DiskBytes(format.FileBytes(proto.Form{Bytes: s.scale * longestPart}, s.scale*longestPart))
	}
}

// rage is the script: faults and work, then calm and the check that everyone is served.
func (s *storm) rage() {
	var tending, working []<-chan struct{}
	for _, h := range s.hosts {
		s.boot(h)
		h.stormy = true
		h.run.chaos.SetActive(true)
		tending = append(tending, s.fork(s.script, func() { s.harass(h) }), s.fork(s.script, func() { s.observe(h) }))
		for _, c := range h.clients {
			working = append(working, s.fork(c.process, func() { s.work(c) }), s.fork(c.process, func() { s.work(c) }))
		}
	}
	tending = append(tending, s.fork(s.script, s.eraseTenants))
	s.sleep(8 * s.stall)
	s.calm = true
	for _, h := range s.hosts {
		h.mend()
	}
	for _, done := range tending {
		s.join(done)
	}
	s.tracef("calm")
	for _, h := range s.hosts {
		h.mend() // Its owner may have been starting.
		// The first client may stay stopped for good, which must not keep the others from being served.
		for _, c := range h.clients[1:] {
			c.proceed()
		}
		for _, m := range h.mounts {
			m.disk.Resize(largeDiskBytes)
		}
	}
	for _, h := range s.hosts {
		for _, c := range h.clients[1:] {
			s.within(s.serviceBound(), "a client of "+h.name+" to be served", func() error { return s.tryService(c) })
		}
		s.checkErasure(h)
	}
	for _, h := range s.hosts {
		h.clients[0].proceed()
	}
	for _, done := range working {
		s.join(done)
	}
	s.checkErased()
}

// boot starts an owner, as often as it takes.
func (s *storm) boot(h *host) {
	for _, m := range h.mounts {
		h.setAway(m, false)
	}
	for tries := 0; h.run == nil && s.failure == nil; tries++ {
		if err := h.start(); err != nil {
			s.tracef("%s does not start: %v", h.name, err)
			if s.sleep(s.stall / 4); tries > 200 {
				s.failf("%s never starts: %v", h.name, err)
			}
		}
	}
}

// serviceBound allows for stuck calls to return, for tiers to be tried again and scanned, and for the accounts of dead owners to expire.
func (s *storm) serviceBound() time.Duration {
	if s.sharedLimit > 0 {
		return 40 * s.stall
	}
	return 10 * s.stall
}

// tryService stores a new prompt to every tier, finds it and loads it.
func (s *storm) tryService(c *client) (err error) {
	s.fresh++
	p, h := prompt{namespace: 9, ranks: 1, name: 100 + s.fresh, chunks: 2, partBytes: 5000}, c.host
	s.in(c.process, func() {
		_ = c.flush() // It reports earlier writes.
		if err = cmp.Or(c.announce(p), firstError(c.do(job{store: true, wait: true, parts: p.parts(), patience: s.stall}))); err != nil {
			return
		}
		if err = c.flush(); h.config.WriteBytesPerDay > 0 && errors.Is(err, proto.ErrDropped) {
			err = nil
		}
		tiers, failure := c.lookup(p.query())
		if err = cmp.Or(err, failure); err == nil && len(tiers) < p.chunks {
			err = errors.New("what it stored is not found")
		}
		err = cmp.Or(err, firstError(c.do(job{parts: p.parts(), patience: s.stall})))
	})
	if stats := h.run.owner.Stats(); stats.DirsDown+stats.DirsIndexing > 0 || stats.Peer.Down || stats.Shared.Down || stats.S3.Down {
		err = cmp.Or(err, errors.New("a tier is down"))
	}
	return cmp.Or(err, h.run.owner.Ready())
}

// checkErasure erases what tryService has stored.
func (s *storm) checkErasure(h *host) {
	namespace := proto.Namespace{9}
	s.in(h.run.process, func() {
		if err := h.run.witness.forget(proto.Erasure{Selection: proto.Selection{Stems: []proto.Stem{namespace.Stem()}}, Reach: proto.OwnTiers}); err != nil {
			s.failf("erasing on %s: %v", h.name, err)
		}
	})
	identities, _ := h.run.owner.Identities(0) // It fails only for another directory.
	left := slices.ContainsFunc(identities, func(id proto.Identity) bool { return id.Digest == namespace && id.RAMBytes+id.DiskBytes > 0 })
	for _, m := range h.mounts {
		left = left || m.own && slices.ContainsFunc(m.disk.Files(), func(path string) bool { return strings.Contains(path, "/"+namespace.String()) })
	}
	if left {
		s.failf("an erased chunk or record is left on %s", h.name)
	}
}
