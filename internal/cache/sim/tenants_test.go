package sim

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

var alice, bob = proto.TenantOf("alice"), proto.TenantOf("bob")

func (p prompt) of(tenant proto.Tenant) prompt {
	p.tenant = tenant
	return p
}

func (s site) tenant(tag proto.Tenant) proto.TenantStatus {
	for _, t := range s.run.owner.Status().Tenants {
		if t.Tenant == tag.String() {
			return t
		}
	}
	return proto.TenantStatus{}
}

func (s site) erase(what proto.Erasure) (erased proto.Erased) {
	s.Helper()
	s.in(s.run.process, func() { erased = testutil.Must(s.run.owner.Forget(context.Background(), what))(s) })
	return erased
}

func byTenant(tag proto.Tenant) proto.Erasure {
	return proto.Erasure{Selection: proto.Selection{Tenant: &tag}}
}

func (s site) miss(q proto.Query) (miss proto.Miss) {
	s.in(s.client.process, func() {
		answer, _, err := s.client.ask(q)
		testutil.Check(s, err)
		miss = answer.Miss
	})
	return miss
}

func TestAFloodTakesOnlyItsQuota(t *testing.T) {
	const ramQuota, diskQuota = 8 * chunkBytes, 2 * MiB
	quota := proto.Quota{RAMBytes: ramQuota, DiskBytes: diskQuota}
	for name, config := range map[string]owner.Config{
		"named":   {Quotas: map[proto.Tenant]proto.Quota{bob: quota}},
		"unnamed": {DefaultQuota: quota, Quotas: map[proto.Tenant]proto.Quota{alice: {}}, Policy: "adaptive"},
	} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s scene) {
				config.RAMBytes, config.CapacityBytes = 2*MiB, 4*MiB
				disk := newDisk()
				a, quiet := s.open(config, disk), chunks(1, 16).of(alice)
				a.keep(quiet)
				for n := range 40 {
					a.keep(chunks(2+n, 4).of(bob))
				}
				testutil.Equal(t, "the other tenant", a.tiers(quiet), strings.Repeat("r", 16))
				testutil.Equal(t, "its keys under the flood's tenant", a.tiers(quiet.of(bob)), strings.Repeat("n", 16))
				testutil.Equal(t, "the flood's RAM", a.tenant(bob).RAMBytes, ramQuota)
				testutil.Equal(t, "the flood's files", len(chunkFiles(disk))-16, diskQuota/(chunkBytes+4*KiB))

				// A smaller quota holds after a restart, and a prefix loads through it.
				a.config.Quotas, a.config.DefaultQuota = map[proto.Tenant]proto.Quota{bob: {DiskBytes: MiB / 2}, alice: {RAMBytes: 2 * chunkBytes}}, proto.Quota{}
				a.reopen().soon(stall, "the smaller quota", func() bool { return len(chunkFiles(disk))-16 == MiB/2/(chunkBytes+4*KiB) })
				a.load(quiet, proto.Disk)
			})
		})
	}
}

func TestAStoppedClientLeavesAQuotaToOthers(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{DefaultQuota: proto.Quota{RAMBytes: 8 * chunkBytes}})
		b := a.neighbour()
		stopped := b.begin(job{store: true, parts: chunks(1, 20).of(alice).parts()})
		for a.stats().RAMBytes == 0 {
			s.sleep(time.Microsecond)
		}
		b.client.stop()
		wantPrompt(t, "another client's store", a.try(job{store: true, parts: chunks(2, 3).of(alice).parts()}))
		b.client.proceed()
		stopped()
	})
}

// everyTier returns two hosts that have all of them.
func (s scene) everyTier(config owner.Config) (a, b site) {
	config.SharedCapacityBytes = 64 * MiB
	a, b = s.site(config, newDisk()), s.site(config, newDisk())
	a.peers, b.peers, a.uploads, b.uploads = true, true, true, true
	return a.reopen(), b.reopen()
}

func (s site) files(tenant proto.Tenant) (count int) {
	for _, m := range s.mounts {
		for _, path := range chunkFiles(m.disk) {
			if strings.Contains(path, tenant.String()) {
				count++
			}
		}
	}
	return count
}

func TestAnErasureReachesEveryTier(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.everyTier(owner.Config{})
		gone, kept, old := chunks(1, 3).of(alice), chunks(1, 3).of(bob), chunks(2, 2)
		for _, p := range []prompt{gone, kept, old} {
			a.keep(p)
		}
		b.load(gone, proto.Peer)
		testutil.Check(t, b.flush())
		a.pin(gone, time.Hour)
		for _, path := range chunkFiles(s.bucket) {
			toFormat1(a.system, bucketMount+path)
		}

		erased := a.erase(byTenant(alice))
		testutil.Equal(t, "the report", fmt.Sprint(erased.Chunks, erased.RAMChunks, erased.Peers, erased.Format1Chunks, erased.Unreached), "12 3 1 2 []")
		testutil.Equal(t, "files", a.files(alice)+b.files(alice), 0)
		testutil.Equal(t, "why it misses", b.miss(gone.query()), proto.WasForgotten)
		a.kill()
		b.kill()
		testutil.Equal(t, "after a crash", a.reopen().tiers(gone)+b.reopen().tiers(gone)+a.tiers(kept), "nnnnnnddd")
		a.keep(gone)
		testutil.Equal(t, "a new store, and its pins", fmt.Sprint(a.tiers(gone), a.tenant(alice).Pins), "rrr0")
	})
}

func TestAnErasureListsWhatItHasNotReached(t *testing.T) {
	for words, spoil := range map[string]func(a, b site){
		"a peer is down":      func(_, b site) { b.stop() },
		"the s3 tier":         func(a, _ site) { a.setAway(a.mounts[1], true) },
		"directory /mnt/0":    func(a, _ site) { a.fail(unix.EIO, calls(vfs.OpSync, "/mnt/0")) },
		"the shared tier":     func(a, _ site) { a.fail(unix.EACCES, calls(vfs.OpRemove, sharedMount)) },
		"no answer for 10s":   func(a, _ site) { a.block(calls(vfs.OpList, bucketMount)) },
		"a peer: this host's": func(_, b site) { b.fail(unix.EIO, calls(vfs.OpRemove, "/mnt/0")) },
	} {
		t.Run(words, func(t *testing.T) {
			play(t, func(s scene) {
				a, b := s.everyTier(owner.Config{})
				p := chunks(1, 2).of(alice)
				a.keep(p)
				b.keep(p)
				spoil(a, b)
				testutil.WantWords(t, strings.Join(a.erase(byTenant(alice)).Unreached, "\n"), words)
				a.mend()
				b.mend()
				b.reopen()
				s.sleep(3 * stall)
				testutil.Equal(t, "places left by a second try", len(a.erase(byTenant(alice)).Unreached), 0)
				testutil.Equal(t, "files", a.files(alice)+b.files(alice), 0)
			})
		})
	}
}

func TestAnErasureListsAHostThatIsBeingReplaced(t *testing.T) {
	play(t, func(s scene) {
		config := owner.Config{SharedCapacityBytes: 16 * MiB}
		a, b := s.open(config), s.open(config)
		b.keep(chunks(1, 2).of(alice))
		old := b.run
		b.run = nil
		old.hangUp()
		s.in(old.process, func() {
			old.owner.Freeze(context.Background())
			old.owner.Bequeath(context.Background()).Arena.Release()
		})
		s.sleep(2 * stall)
		testutil.WantWords(t, strings.Join(a.erase(byTenant(alice)).Unreached, ""), "share the directory (1)")
		s.in(old.process, old.owner.Withdraw)
		old.die()
		testutil.Equal(t, "places left once it has withdrawn", len(a.erase(byTenant(alice)).Unreached), 0)
	})
}

func TestATenantIsServedWhileFormat1IsCounted(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{SharedCapacityBytes: 16 * MiB})
		a.keep(chunks(1, 1))
		blocked, release := a.block(calls(vfs.OpRead, ".kv"))
		done := s.fork(a.run.process, func() { testutil.Must(a.run.owner.Forget(context.Background(), byTenant(alice)))(t) })
		a.soon(time.Second, "the count", func() bool { return *blocked > 0 })
		a.store(chunks(2, 1).of(alice))
		release()
		s.join(done)
	})
}

func TestAnErasureReachesStoresUnderWay(t *testing.T) {
	play(t, func(s scene) {
		a, p := s.open(owner.Config{}, newDisk()), chunks(1, 40).of(alice)
		b := a.neighbour()
		result := b.begin(job{store: true, parts: p.parts(), windowBytes: 1})
		a.soon(time.Second, "its first chunk", func() bool { return a.stats().Chunks > 0 })
		b.client.stop()
		a.erase(byTenant(alice))
		b.client.proceed()
		testutil.WantError(t, result()[39].err, proto.ErrDropped, "forgotten")
		testutil.Equal(t, "what the job has stored", a.stats().Chunks, 0)
	})
}

func TestAModelIsErasedWhereOnlyHeadersNameIt(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.everyTier(owner.Config{})
		gone, kept := chunks(1, 2).of(alice), prompt{namespace: 1, ranks: 1, name: 1, chunks: 2, partBytes: chunkBytes}
		testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: gone.parts(), label: "llama"})))
		testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: kept.parts(), label: "llama 2"})))
		testutil.Check(t, a.flush())
		a.reopen()
		testutil.Equal(t, "chunks", b.erase(proto.Erasure{Selection: proto.Selection{Model: "llama"}}).Chunks, 6)
		testutil.Equal(t, "lookups", a.tiers(gone)+a.tiers(kept), "nndd")
	})
}

func TestAModelIsErasedByAnyOfItsNames(t *testing.T) {
	for _, name := range []string{"in the record", "first label", "second label"} {
		t.Run(name, func(t *testing.T) {
			play(t, func(s scene) {
				config := owner.Config{SharedCapacityBytes: 16 * MiB}
				a, b, first, second := s.open(config), s.open(config), chunks(1, 20), chunks(2, 1)
				record := first.record()
				record.Fields = []proto.Field{{Name: "model", Value: "in the record"}}
				s.in(a.run.process, func() { testutil.Check(t, a.run.owner.Connect().Announce(context.Background(), record)) })
				testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: first.parts(), label: "first label"})))
				testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: second.parts(), label: "second label"})))
				testutil.Check(t, a.flush())
				a.stop()
				testutil.Equal(t, "chunks of another model", b.erase(proto.Erasure{Selection: proto.Selection{Model: "another"}}).Chunks, 0)
				testutil.Equal(t, "chunks", b.erase(proto.Erasure{Selection: proto.Selection{Model: name}}).Chunks, 21)
			})
		})
	}
}

func TestALabelOnOneChunkNamesAModelThatIsFoundElsewhereToo(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: chunks(1, 1).parts(), label: "llama"})))
		for namespace := range byte(3) {
			renamed := prompt{namespace: 1 + namespace, ranks: 1, name: 1, chunks: 200, partBytes: 4 * KiB}
			testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: renamed.parts()[:1], label: "llama"})))
			testutil.Check(t, a.flush())
			testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: renamed.parts()[1:], label: "renamed"})))
			testutil.Check(t, a.flush())
		}
		testutil.Equal(t, "chunks", a.reopen().erase(proto.Erasure{Selection: proto.Selection{Model: "llama"}}).Chunks, 601)
	})
}

func TestATimeToLive(t *testing.T) {
	play(t, func(s scene) {
		a, b := s.everyTier(owner.Config{Quotas: map[proto.Tenant]proto.Quota{bob: {TTL: 2 * time.Minute}}})
		byStore, byQuota, lasting := chunks(1, 2).of(alice), chunks(2, 2).of(bob), chunks(3, 2)
		testutil.Check(t, firstError(a.try(job{store: true, wait: true, parts: byStore.parts(), ttl: time.Minute})))
		a.keep(byQuota)
		a.keep(lasting)
		b.load(byStore, proto.Peer)
		a.reopen()
		s.sleep(58 * time.Second)
		testutil.Equal(t, "before its time", a.tiers(byStore)+b.tiers(byStore), "ddrr")
		s.sleep(4 * time.Second)
		testutil.Equal(t, "after its time", a.tiers(byStore)+b.tiers(byStore)+a.tiers(byQuota), "nnnndd")
		testutil.Equal(t, "why it misses", b.miss(byStore.query()), proto.WasExpired)
		testutil.Equal(t, "files of it, which only the shared directory and the bucket have", a.files(alice), 4)
		s.sleep(time.Minute)
		testutil.Equal(t, "after the tenant's time", a.tiers(byQuota)+b.tiers(byQuota)+a.tiers(lasting), "nnnndd")
		testutil.Equal(t, "chunks that an erasure finds expired", a.erase(proto.Erasure{Expired: true, Selection: byTenant(bob).Selection}).Chunks, 4)
		s.sleep(time.Hour)
		testutil.Equal(t, "files in the shared directory after an hour", len(chunkFiles(s.shared)), 2)
		testutil.Equal(t, "objects in the bucket, of a server that may not last a day", len(chunkFiles(s.bucket)), 2)

		// A time to live that is set later applies to the files that are there.
		a.config.TTL = time.Minute
		q := lasting.query()
		q.Local = true
		testutil.Equal(t, "older chunks", a.reopen().lookup(q), "")
	})
}

func TestATimeToLiveReachesWhatTheSharedDirectoryHadBefore(t *testing.T) {
	play(t, func(s scene) {
		config := owner.Config{SharedCapacityBytes: 16 * MiB}
		a, renewed, idle := s.open(config), chunks(1, 2), chunks(2, 2)
		a.keep(renewed)
		a.keep(idle)
		a.config.TTL = time.Minute
		testutil.Equal(t, "lookups", a.reopen().tiers(renewed), "nn")
		testutil.WantError(t, firstError(a.try(job{parts: idle.parts()})), proto.ErrNotFound)
		a.keep(renewed)
		a.reopen().load(renewed, proto.Shared)
		testutil.Equal(t, "erased before their time", a.erase(proto.Erasure{Expired: true}).Chunks, 0)
		s.sleep(2 * time.Minute)
		testutil.Equal(t, "erased after it", a.erase(proto.Erasure{Expired: true}).Chunks, 4)
	})
}

func TestWhyALookupMisses(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{RAMBytes: 8 * chunkBytes, Quotas: map[proto.Tenant]proto.Quota{bob: {RAMBytes: KiB}}})
		evicted, half, damaged := chunks(1, 1), prompt{ranks: 2, name: 2, chunks: 1, partBytes: KiB}, chunks(3, 1)
		a.store(evicted)
		a.store(chunks(4, 8))
		a.try(job{store: true, parts: half.parts()[:1], label: "model"})
		a.try(job{store: true, parts: chunks(5, 1).of(bob).parts()})
		a.store(damaged)
		a.try(job{parts: damaged.parts(), slander: true})
		other := chunks(4, 1)
		other.namespace = 1
		for want, p := range []prompt{
			proto.NoMiss: chunks(4, 1), proto.NeverStored: chunks(6, 1), proto.WasEvicted: evicted, proto.WasDropped: chunks(5, 1).of(bob),
			proto.WasDamaged: damaged, proto.Incomplete: half, proto.OtherIdentity: other,
		} {
			if q := p.query(); p.chunks > 0 {
				q.Label = "model"
				testutil.Equal(t, "the reason", a.miss(q), proto.Miss(want))
				testutil.Equal(t, "lookups counted for it", a.run.owner.Status().Misses[proto.Miss(want).String()], int64(min(want, 1)))
			}
		}
	})
}
