package peers

import (
	"bytes"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// Each has room for the part that it borrows, or for the one that it lends from its directory, but not for both.
func TestHostsWithFullArenasBorrowFromEachOther(t *testing.T) {
	hosts := []*host{newHost(t, options(nobody(t)), t.TempDir()), newHost(t, options(nobody(t)), t.TempDir())}
	parts, data := []proto.Part{newPart(), newPart()}, bytes.Repeat([]byte{7}, ramBytes/5*3)
	var reading, loads sync.WaitGroup
	for i, h := range hosts {
		h.store(parts[i], data)
		h.flood()
		h.placement.Store(&placement{direct: h.roster.setMembers([]transfer.Address{hosts[1-i].network.Address()})})
		reading.Add(1)
		h.beforeRead = func() { reading.Done(); reading.Wait() }
	}
	for i, h := range hosts {
		loads.Go(func() {
			if _, err := h.load(parts[1-i], data); err != nil && !errors.Is(err, proto.ErrNotFound) {
				t.Error(err)
			}
		})
	}
	loads.Wait()
	hosts[0].beforeRead = nil
	testutil.Check(t, hosts[1].client.Flush(t.Context()))
	if _, err := hosts[0].load(parts[1], data); err != nil {
		t.Errorf("on its own: %v", err)
	}
}

func TestALoanWithoutRoomIsRefused(t *testing.T) {
	// The budget allows one file, so the held part has none.
	lender := newHostWith(t, options(nobody(t)), owner.Config{Dirs: []string{t.TempDir()}, WriteBytesPerDay: 24})
	asker, filed, held, data := newHost(t, options(lender.hostPort())), newPart(), newPart(), newData()
	lender.store(filed, data)
	lender.store(held, make([]byte, ramBytes-partBytes/2))
	testutil.Must(lender.client.Lookup(t.Context(), proto.Query{
		Shelves: []proto.Shelf{held.Shelf}, Keys: []proto.Key{held.Key}, Hold: 1, HoldFor: time.Hour,
	}))(t)
	_, err := asker.load(filed, data)
	testutil.WantError(t, err, proto.ErrNotFound, "")
	lender.client.Release(1)
	asker.wantLoad(filed, data, proto.Peer)
}

// A slowDisk holds up the opening of files while it is locked.
type slowDisk struct {
	vfs.OS
	sync.RWMutex
	waiting atomic.Int32
}

func (d *slowDisk) Open(path string, flags int) (vfs.File, error) {
	d.waiting.Add(1)
	d.RLock()
	defer d.RUnlock()
	d.waiting.Add(-1)
	return d.OS.Open(path, flags)
}

// stalledLender has parts that take more than the loans' share of its arena on a disk that has stalled. Each holds data.
func stalledLender(t *testing.T) (lender *host, disk *slowDisk, parts []proto.Part, data []byte, resume func()) {
	disk, data = new(slowDisk), newData()[:1<<20]
	lender = newHostWith(t, options(nobody(t)), owner.Config{Dirs: []string{t.TempDir()}, FS: disk})
	for i := range 8 {
		parts = append(parts, newPart())
		lender.store(parts[i], data)
	}
	lender.flood()
	disk.Lock()
	resume = sync.OnceFunc(disk.Unlock)
	t.Cleanup(resume)
	return lender, disk, parts, data, resume
}

func TestALendersSlowDiskLeavesItsRAMToLend(t *testing.T) {
	lender, disk, parts, data, resume := stalledLender(t)
	asker := newHost(t, options(lender.hostPort()))
	var loads sync.WaitGroup
	defer loads.Wait()
	defer resume()
	for _, part := range parts {
		loads.Go(func() {
			if _, err := asker.load(part, data); err != nil {
				t.Error(err)
			}
		})
	}
	testutil.Eventually(t, "the loans to wait", func() bool { return disk.waiting.Load() > 0 && int(lender.lender.lastLease.Load()) == len(parts) })
	warm := newPart()
	lender.store(warm, data)
	asker.wantLoad(warm, data, proto.Peer)
}

func TestALendersSlowDiskIsNotHeldAgainstTheTier(t *testing.T) {
	lender, _, parts, data, _ := stalledLender(t)
	opts := options(lender.hostPort())
	opts.tuning.stall = 100 * time.Millisecond
	asker := newHostWith(t, opts, owner.Config{Stall: longEnough / 3})
	var loads sync.WaitGroup
	for _, part := range parts {
		loads.Go(func() {
			if _, err := asker.load(part, data); !errors.Is(err, proto.ErrNotFound) {
				t.Errorf("the load ended with %v", err)
			}
		})
	}
	loads.Wait()
	if stats := asker.owner.Stats().Peer; stats.Down || stats.FailedReads > 0 {
		t.Fatalf("one peer counts against all: %+v", stats)
	}
	asker.awaitLog("brought no bytes")
}

func TestASlowPeerStaysDown(t *testing.T) {
	const patience = 100 * time.Millisecond
	asker, _, link, part, _ := pair(t, func(o *Options) { o.tuning.patience, o.tuning.beat = patience, patience/10 })
	link.lag.Store(int64(2 * patience))
	testutil.Must(asker.Find(t.Context(), query(part)))(t)
	// Probes that began before the lag are over by then.
	time.Sleep(5 * patience)
	testutil.Eventually(t, "the peer to be down", func() bool {
		testutil.Must(asker.Find(t.Context(), query(part)))(t)
		return len(asker.roster.others(true)) == 1
	})
	time.Sleep(10 * patience)
	if _, down := asker.Members(); down == 0 {
		t.Error("lookups wait for it again")
	}
	asker.awaitLog("longer than 100ms")
	link.lag.Store(0)
	asker.awaitMembers(1, 0)
}

func TestAnotherSecretGetsNothing(t *testing.T) {
	lender, part, data := newHost(t, options(nobody(t))), newPart(), newData()
	lender.store(part, data)
	// As when the hosts start one after the other, the first failure has another cause.
	link := newRelay(t, lender.hostPort())
	restore, opts := link.outage(), options(link.Addr().String())
	opts.Agent.Secret, opts.tuning.beat = secret+"?", 10*time.Millisecond
	asker := newHost(t, opts)
	asker.awaitMembers(1, 1)
	restore()
	asker.awaitLog("another secret")
	_, err := asker.load(part, data)
	testutil.WantError(t, err, proto.ErrNotFound, "")
	time.Sleep(10 * opts.tuning.beat)
	if lines := asker.logged.Count("a peer is down"); lines != 2 || asker.logged.Count(secret) > 0 {
		t.Errorf("two causes took %d lines, or the secret is in the log", lines)
	}
}

func TestAWrongAdvertisedAddressIsNamed(t *testing.T) {
	lender, wrong := newHost(t, options(nobody(t))), nobody(t)
	opts := options(lender.hostPort())
	opts.Agent.Advertise, opts.tuning.silence = wrong, 500*time.Millisecond
	newHost(t, opts).awaitLog("has to reach this host at telpher://" + wrong)
	lender.awaitLog("at the address that it advertises\" peer=telpher://" + wrong)
}

func TestALenderAtItsLimitStillEndsLoans(t *testing.T) {
	asker, lender, link, part, data := pair(t, func(*Options) {})
	resume := link.stall()
	defer resume()
	loaded := make(chan error, 1)
	go func() { _, err := asker.load(part, data); loaded <- err }()
	testutil.Eventually(t, "the read to begin", link.holding.Load)
	lender.lender.serving.Add(maxServing)
	resume()
	testutil.Check(t, <-loaded)
}
