package peers

import (
	"context"
	"encoding/hex"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/tier/tiertest"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/etcdtest"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/etcd"
	"github.com/telpher-io/telpher/transfer/ucx"
)

func TestSuite(t *testing.T) {
	tiertest.Run(t, func(t *testing.T) tiertest.Rig {
		dir := t.TempDir()
		lender, files := newHost(t, options(nobody(t)), dir), drive.NewFolder(vfs.OS{}, dir)
		relay := newRelay(t, lender.hostPort())
		return tiertest.Rig{
			Backend: New(options(relay.Addr().String())),
			Plant: func(header format.Header, data []byte) {
				lender.storeAs(header.Part, header.PlainBytes, header.Form, data)
			},
			Damage: func(p proto.Part) {
				lender.flood()
				data := testutil.Must(os.ReadFile(files.Path(p)))(t)
				data[len(data)-proto.PageBytes]++
				testutil.Check(t, os.WriteFile(files.Path(p), data, 0o600))
			},
			Drop: func(p proto.Part) {
				lender.flood()
				testutil.Check(t, os.Remove(files.Path(p)))
			},
			Outage: relay.outage,
			Stall:  relay.stall,
		}
	})
}

// pair returns an asker, and a lender behind a relay that has one part.
func pair(t *testing.T, adjust func(*Options)) (asker, lender *host, link *relay, part proto.Part, data []byte) {
	opts := options(nobody(t))
	adjust(&opts)
	lender = newHost(t, opts)
	link = newRelay(t, lender.hostPort())
	opts.Static = []string{link.Addr().String()}
	part, data = newPart(), newData()
	lender.store(part, data)
	return newHost(t, opts), lender, link, part, data
}

func TestOverUCX(t *testing.T) {
	transports := []transfer.Transport{ucx.New(ucx.Options{})}
	trial, err := transfer.NewAgent(transfer.Options{Transports: transports})
	testutil.Need(t, "ucx", err)
	testutil.Check(t, trial.Close(t.Context()))
	asker, lender, link, part, data := pair(t, func(o *Options) { o.Agent.Transports, o.tuning.path = transports, transfer.UCX })
	asker.wantLoad(part, data, proto.Peer)
	if link.holding.Load() {
		t.Error("the part went over the agents' own connections")
	}
	lost := newPart()
	lender.store(lost, data)
	testutil.Must(asker.Find(t.Context(), query(lost)))(t)
	lender.stop()
	_, err = asker.load(lost, data)
	testutil.WantError(t, err, proto.ErrNotFound, "")
}

func TestBytesSpoiltOnTheWayAreRefused(t *testing.T) {
	asker, lender, link, part, data := pair(t, func(o *Options) { o.Agent.Cleartext = true })
	link.spoil.Store(true)
	_, err := asker.load(part, data)
	testutil.WantError(t, err, proto.ErrCorrupt, "changed on the way")
	asker.wantLoad(part, data, proto.Peer)
	asker.wantLoad(part, data, proto.RAM)
	if served := lender.owner.Stats().ServedBytes; served != partBytes {
		t.Errorf("the lender served %d bytes, want %d", served, partBytes)
	}
}

// A spoiler is a path without checksums of its own, which changes a byte of each get.
type spoiler struct {
	link
	spoil func()
}

func (s spoiler) get(ctx context.Context, runs []run) error {
	defer s.spoil()
	return s.link.get(ctx, runs)
}

func TestBytesSpoiltOnAnotherPathAreRefused(t *testing.T) {
	asker, lender, _, _, data := pair(t, func(*Options) {})
	asker.summing, data = true, data[:100]
	sound, spoilt := newPart(), newPart()
	lender.store(sound, data)
	lender.store(spoilt, data)
	asker.wantLoad(sound, data, proto.Peer)
	p, into := asker.roster.others(false)[0], arena.Extent{Offset: ramBytes / 2, Size: proto.PageBytes}
	memory, c := asker.env.Arena.Slice(into), asker.links.take(p)
	c.dialing <- struct{}{}
	c.link = spoiler{c.link, func() { memory[0]++ }}
	<-c.dialing
	_, err := asker.node.Read(t.Context(), spoilt, 100, tier.Memory{Extents: []arena.Extent{into}, Buffers: [][]byte{memory}, Progress: func() {}})
	testutil.WantError(t, err, proto.ErrCorrupt, "changed on the way")
}

// The read outlasts several terms of its loan, while the lender evicts all that it can.
func TestALentPartStays(t *testing.T) {
	const beat = time.Second
	asker, lender, link, part, data := pair(t, func(o *Options) { o.tuning.beat = beat })
	resume := link.stall()
	defer resume()
	loaded := make(chan error)
	go func() { _, err := asker.load(part, data); loaded <- err }()
	testutil.Eventually(t, "the read to begin", link.holding.Load)
	time.Sleep((loanBeats + 1) * beat)
	lender.flood()
	resume()
	testutil.Check(t, <-loaded)
	lender.flood()
	_, err := lender.client.Lookup(t.Context(), proto.Query{Shelves: []proto.Shelf{part.Shelf}, Keys: []proto.Key{part.Key}, Local: true})
	if testutil.Check(t, err); lender.owner.Stats().RAMHits != 0 {
		t.Error("the part is still pinned after its loan")
	}
}

func TestALoanExpires(t *testing.T) {
	asker, lender, _, part, _ := pair(t, func(o *Options) { o.tuning.beat = 200 * time.Millisecond })
	asker.awaitMembers(1, 0)
	p := asker.roster.others(false)[0]
	const loan = 7
	testutil.Must(asker.ask(t.Context(), p, message{
		Verb: verbBorrow, ID: loan, Shelves: shelvesOut(part.Shelf), Keys: []proto.Key{part.Key}, Bytes: partBytes,
	}))(t)
	testutil.Eventually(t, "the part to be evicted", func() bool {
		lender.flood()
		return !slices.Contains(testutil.Must(asker.Find(t.Context(), query(part)))(t), true)
	})
	if _, err := asker.giveBack(t.Context(), p, loan, partBytes); err == nil || err.Error() != errNoLoan.Error() {
		t.Errorf("the return of an expired loan: %v", err)
	}
}

func query(parts ...proto.Part) (q tier.Query) {
	for _, part := range parts {
		q.Shelves, q.Keys = []proto.Shelf{part.Shelf}, append(q.Keys, part.Key)
	}
	return q
}

func TestAPrefixSpreadOverPeers(t *testing.T) {
	lenders := []*host{newHost(t, options(nobody(t))), newHost(t, options(nobody(t)))}
	asker := newHost(t, options(lenders[0].hostPort(), nobody(t), lenders[1].hostPort()))
	var parts []proto.Part
	for i := range maxFindKeys + 10 {
		parts = append(parts, newPart())
		lenders[i%2].store(parts[i], parts[i].Key[:])
	}
	found := testutil.Must(asker.Find(t.Context(), query(append(parts, newPart(), parts[0])...)))(t)
	if len(found) != len(parts) || slices.Contains(found, false) {
		t.Fatalf("found a prefix of %d, want %d", len(found), len(parts))
	}
	for _, part := range parts[len(parts)-4:] {
		asker.wantLoad(part, part.Key[:], proto.Peer)
	}
	asker.awaitMembers(3, 1)
}

func TestAnotherHolderStepsIn(t *testing.T) {
	first, second := newHost(t, options(nobody(t))), newHost(t, options(nobody(t)))
	asker, part, data := newHost(t, options(first.hostPort(), second.hostPort())), newPart(), newData()
	first.store(part, data)
	testutil.Must(asker.Find(t.Context(), query(part)))(t)
	second.store(part, data)
	first.stop()
	asker.wantLoad(part, data, proto.Peer)
	asker.awaitMembers(2, 1)
}

func TestQuestionsDoNotTravelOn(t *testing.T) {
	far := newHost(t, options(nobody(t)))
	near := newHost(t, options(far.hostPort()))
	asker, part, data := newHost(t, options(near.hostPort())), newPart(), newData()
	far.store(part, data)
	_, err := asker.load(part, data)
	testutil.WantError(t, err, proto.ErrNotFound, "")
	near.wantLoad(part, data, proto.Peer)
	asker.wantLoad(part, data, proto.Peer)
}

func TestAStaticListMayNameItsOwnHost(t *testing.T) {
	first := newHost(t, options(nobody(t)))
	opts := options(first.hostPort())
	opts.Agent.Listen = first.hostPort()
	first.stop()
	newHost(t, opts).awaitMembers(0, 0)
}

func TestMembersFromEtcd(t *testing.T) {
	server := etcdtest.Start(t, etcdtest.Options{})
	opts := options()
	opts.Agent.Secret, opts.Etcd = "", &etcd.Options{Endpoints: []string{server.Endpoint}}
	asker, lender, part, data := newHost(t, opts), newHost(t, opts), newPart(), newData()
	lender.store(part, data)
	asker.awaitMembers(1, 0)
	testutil.Eventually(t, "the member to be placed", func() bool { return len(asker.placement.Load().direct) == 1 })
	asker.wantLoad(part, data, proto.Peer)
	lender.stop()
	asker.awaitMembers(0, 0)

	stale := func() bool { return asker.owner.Stats().Peer.MembersStale }
	server.Kill()
	testutil.Eventually(t, "the figures to show that etcd is down", stale)
	server.Restart()
	testutil.Eventually(t, "the figures to show that etcd is back", func() bool { return !stale() })
}

// With a secret, a host that restarts has the address that it had, and only etcd's key shows that its locations are lost.
func TestLocationsInARealGroup(t *testing.T) {
	opts := options()
	opts.Etcd, opts.tuning.few = &etcd.Options{Endpoints: []string{etcdtest.Start(t, etcdtest.Options{}).Endpoint}}, 1
	opts.tuning.beat = 100 * time.Millisecond
	lender, asker, third := newHost(t, opts), newHost(t, opts), newHost(t, opts)
	// A relay that has yet to hear of a keeper would keep its notices to itself, until the next repeat.
	for _, h := range []*host{lender, asker, third} {
		testutil.Eventually(t, "the members to be placed", func() bool { return len(h.placement.Load().members) == 2 })
	}
	var parts []proto.Part
	for i := range 100 {
		parts = append(parts, newPart())
		lender.store(parts[i], parts[i].Key[:])
	}
	allFound := func() bool {
		return !slices.ContainsFunc(parts, func(p proto.Part) bool {
			asker.forgetRecentHolders()
			return len(testutil.Must(asker.Find(t.Context(), query(p)))(t)) == 0
		})
	}
	testutil.Eventually(t, "all to be found", allFound)
	opts.Agent.Listen = third.hostPort()
	withdraw := third.Stay()
	defer withdraw()
	third.stop()
	newHost(t, opts)
	testutil.Eventually(t, "all to be found after the restart", allFound)
}

func TestMistakesInTheOptions(t *testing.T) {
	for mention, opts := range map[string]Options{
		"who the peers are": {},
		"needs a secret":    {Static: []string{"127.0.0.1:7400"}},
		"at least 16":       {Static: []string{"127.0.0.1:7400"}, Agent: transfer.Options{Secret: "short"}},
		`"no-port"`:         options("no-port"),
		"the limit is 1024": options(make([]string, maxStatic+1)...),
	} {
		_, err := kvcache.Open(t.Context(), kvcache.Options{RAMBytes: 1 << 20, Backends: []kvcache.Backend{New(opts)}})
		testutil.WantError(t, err, kvcache.ErrInvalid, mention)
	}
}

// The largest messages have to fit in a notification.
func TestMessageSizes(t *testing.T) {
	h := newHost(t, options(nobody(t)))
	loan := message{Segments: map[int]transfer.Key{}, Extents: slices.Repeat([]extent{{Segment: 127, Page: 1 << 30, Pages: 1 << 22}}, maxExtents)}
	for i := range 128 {
		loan.Segments[i] = h.segments[0]
	}
	for _, m := range []message{
		loan,
		{ReplyTo: make([]byte, 400), Keys: make([]proto.Key, maxFindKeys), Shelves: slices.Repeat([]shelf{{Group: 255, Ranks: 64}}, proto.MaxGroups)},
		{Notices: slices.Repeat([]notice{{Chunk: 1 << 63, Holder: 1 << 63}}, maxNotices)},
		{Locations: slices.Repeat([]location{{Holders: slices.Repeat([]hostID{1 << 63}, maxLeads)}}, maxFindKeys)},
		{Sums: slices.Repeat([]uint32{1 << 31}, proto.MaxPartBytes/pieceBytes)},
	} {
		if size := len(testutil.Must(h.encode(m))(t)); size > transfer.MaxNotificationBytes-32 {
			t.Errorf("a message of %d bytes", size)
		}
	}
}

// FuzzMessage takes whatever decodes as a question and as a loan's place.
func FuzzMessage(f *testing.F) {
	for _, seed := range []string{"", "a10001", "a300010102181b00", "a200010c8183000001"} {
		f.Add(testutil.Must(hex.DecodeString(seed))(f))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		m, err := decode(data)
		if err != nil {
			return
		}
		if part, err := m.part(); err == nil && part.Rank >= part.Shelf.Ranks {
			t.Errorf("rank %d of %d", part.Rank, part.Shelf.Ranks)
		}
		if spans, err := m.spans(proto.PageBytes); err == nil && len(cut([]transfer.Span{{Size: proto.PageBytes}}, spans, 100)) != 1 {
			t.Error("100 bytes are not one piece")
		}
	})
}

func TestJunkQuestionsAreSurvived(t *testing.T) {
	asker, lender, _, part, data := pair(t, func(*Options) {})
	asker.awaitMembers(1, 0)
	p := asker.roster.others(false)[0]
	ctx, cancel := context.WithTimeout(t.Context(), longEnough)
	defer cancel()
	for range 50 {
		testutil.Check(t, asker.through(ctx, p, func(l link) error { return l.notify(ctx, []byte("junk")) }))
	}
	for _, m := range []message{
		{Verb: 99}, {Verb: verbBorrow}, {Verb: verbRenew}, {Verb: verbFind, Keys: []proto.Key{{1}}},
		{Verb: verbBorrow, Shelves: shelvesOut(part.Shelf), Keys: []proto.Key{part.Key}, Bytes: -1},
	} {
		if answer, _ := asker.ask(ctx, p, m); answer == nil || answer.Error == "" {
			t.Errorf("%+v was answered with %+v", m, answer)
		}
	}
	if lines := lender.logged.Count("is ignored"); lines == 0 || lines > int(longEnough/warningInterval) {
		t.Errorf("50 bad messages took %d lines of the log", lines)
	}
	asker.wantLoad(part, data, proto.Peer)
}
