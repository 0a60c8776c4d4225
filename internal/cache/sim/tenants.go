package sim

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

// fleeting is the tenant whose stores have a time to live.
var fleeting = proto.Tenant{4}

// identity returns the erasure of the prompt's.
func (p prompt) identity() proto.Erasure {
	return proto.Erasure{Selection: proto.Selection{Stems: []proto.Stem{p.shelf().Namespace.Stem()}}}
}

// addQuotas gives most hosts some. The audit checks them after every step.
func (s *storm) addQuotas(config *owner.Config) {
	anyQuota := func(ramBytes ...int64) (q proto.Quota) {
		if q.RAMBytes = s.scale * pick(s.kernel, ramBytes...); config.CapacityBytes > 0 {
			q.DiskBytes = s.scale * pick[int64](s.kernel, 0, 128<<10, 512<<10)
		}
		return q
	}
	if !s.oneIn(3) {
		config.DefaultQuota = anyQuota(0, 160<<10, 256<<10)
		config.Quotas = map[proto.Tenant]proto.Quota{{1}: anyQuota(32<<10, 128<<10), {2}: anyQuota(0, 96<<10)}
	}
}

// steer pins or prefetches. The faults may fail either.
func (s *storm) steer(c *client, p prompt) {
	target := proto.Target{Query: among(p, p.inSplit((p.split+1)%3))}
	if s.oneIn(4) {
		target = proto.Target{Selection: proto.Selection{Tenant: &p.tenant}}
	}
	if s.oneIn(2) {
		_, _ = c.pin(proto.Pinning{Target: target, For: pick(s.kernel, 0, 1+s.upTo(4*s.stall))})
	} else {
		_, _ = c.prefetch(target)
	}
}

func (c *client) pin(p proto.Pinning) (proto.Tally, error) {
	s := c.session()
	return call(context.Background(), s, func() (proto.Tally, error) { return s.end.Pin(context.Background(), p) })
}

func (c *client) prefetch(t proto.Target) (proto.Tally, error) {
	s := c.session()
	return call(context.Background(), s, func() (proto.Tally, error) { return s.end.Prefetch(context.Background(), t) })
}

// eraseTenants has clients of any hosts store and load a new tenant's prompt, and erases the tenant meanwhile, until the calm.
func (s *storm) eraseTenants() {
	for number := byte(0); !s.calm && s.failure == nil; number++ {
		p, erasing := s.anyPrompt(), false
		p.tenant, p.chunks = proto.Tenant{0: 0xee, 1: number}, 6
		for range 4 {
			c := pick(s.kernel, pick(s.kernel, s.hosts...).clients...)
			c.Go(func() {
				for end := s.now + s.stall; s.now < end && !s.calm; c.sleep(s.upTo(s.stall / 20)) {
					// A store that begins after the erasure has may stay. One part at a time makes it last.
					c.do(job{store: !erasing && s.oneIn(2), parts: p.parts(), windowBytes: 1, patience: s.stall})
				}
			})
		}
		s.sleep(s.upTo(s.stall / 2))
		h, failure := pick(s.kernel, s.hosts...), proto.ErrUnavailable
		for tries := 0; tries < 4 && failure != nil; tries++ {
			if r := h.run; r != nil {
				erasing = true
				s.in(r.process, func() { failure = r.witness.forget(proto.Erasure{Selection: proto.Selection{Tenant: &p.tenant}}) })
			}
			s.sleep(s.stall / 20)
		}
		if failure == nil {
			s.erased = append(s.erased, p)
			s.faults["tenant erased"]++
		}
	}
}

// seekErased wants neither a lookup nor a load to find what has been erased.
func (s *storm) seekErased(c *client) {
	if len(s.erased) == 0 {
		return
	}
	p := pick(s.kernel, s.erased...)
	q := p.query()
	q.Each = true
	tiers, _ := c.lookup(q) // What fails is a miss.
	if slices.ContainsFunc(tiers, func(t proto.Tier) bool { return t != proto.NoTier }) ||
		slices.ContainsFunc(c.do(job{parts: p.parts(), patience: s.stall}), func(it *item) bool { return it.err == nil }) {
		s.failf("a chunk of an erased tenant is served on %s", c.host.name)
	}
}

// checkErased wants no file of theirs, on any disk.
func (s *storm) checkErased() {
	for _, p := range s.erased {
		for _, h := range s.hosts {
			for _, m := range h.mounts {
				if slices.ContainsFunc(m.disk.Files(), func(path string) bool { return strings.HasSuffix(path, p.tenant.String()+".kv") }) {
					s.failf("a file of an erased tenant is left in %s on %s", m.path, h.name)
				}
			}
		}
	}
}

// Spread implements tier.Spreader, one host after the other.
func (p *peers) Spread(ctx context.Context, what proto.Erasure, progress func()) (all tier.Erased) {
	others := p.others()
	if len(others) < len(p.run.host.hosts)-1 {
		all.Leavef("a peer is down")
	}
	for _, c := range others {
		// These belong to the peer's process.
		var bar context.Context
		var lift context.CancelFunc
		report, err := call(ctx, c, func() (report tier.Erased, err error) {
			bar, lift = c.run.WithTimeout(context.Background(), 4*cmp.Or(c.run.host.config.Stall, 10*time.Second))
			reported := make(chan struct{})
			c.run.Go(func() {
				c.run.lender.Erase(bar, what, func(erased tier.Erased) {
					report = erased
					close(reported)
				})
			})
			err = c.run.Await(context.Background(), reported)
			return report, err
		})
		if progress(); err != nil {
			all.Leavef("a peer: %v", err)
			continue
		}
		report.Peers = 1
		all.Add("a peer: ", report.Erased)
		all.Sharers = append(all.Sharers, report.Sharers...)
		defer func() {
			_, err := call(ctx, c, func() (struct{}, error) {
				lapsed := context.Cause(bar)
				lift()
				return struct{}{}, errors.Join(lapsed, sched.Sleep(context.Background(), c.run.process, time.Millisecond))
			})
			if err != nil {
				all.Leavef("a peer: %v", err)
			}
		}()
	}
	return all
}
