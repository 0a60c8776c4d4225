package peers

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// largest returns a record of which two would not fit one message.
func largest(split int) proto.Record {
	return proto.Record{Fields: []proto.Field{{Value: strings.Repeat("v", proto.MaxFieldsBytes)}}, Split: fmt.Sprintf("%0*d", proto.MaxSplitBytes, split)}
}

func (h *host) announce(splits ...int) {
	for _, split := range splits {
		testutil.Check(h, h.client.Announce(h.Context(), largest(split)))
	}
}

func (h *host) splits() int {
	return len(testutil.Must(h.client.Records(h.Context(), proto.Stem{}))(h).List)
}

func (h *host) awaitSplits(count int) {
	h.Helper()
	testutil.Eventually(h.T, fmt.Sprint(count, " splits"), func() bool { return h.splits() == count })
}

// No beat comes in this test, so each record travels because of an announcement. The lender knows the asker only as a stranger.
func TestAnAnnouncementReachesBothWays(t *testing.T) {
	asker, lender, _, _, _ := pair(t, func(o *Options) { o.tuning.beat = time.Hour })
	asker.awaitMembers(1, 0)
	lender.announce(0, 1, 2)
	testutil.Equal(t, "the splits on a host that has no use for them", asker.splits(), 0)
	asker.announce(3)
	asker.awaitSplits(4)
	lender.awaitSplits(4)
	lender.announce(4)
	asker.awaitSplits(5)
}

func TestAPeerThatWasCutOffCatchesUp(t *testing.T) {
	asker, lender, link, _, _ := pair(t, func(o *Options) { o.tuning.beat = 20 * time.Millisecond })
	restore := link.outage()
	asker.announce(0, 1)
	asker.awaitMembers(1, 1)
	restore()
	// It has only a chunk of the identity, and no client.
	lender.awaitSplits(2)
}

func TestAnOpaqueIdentityCostsNoExchange(t *testing.T) {
	asker, lender, _, _, _ := pair(t, func(o *Options) { o.tuning.beat = time.Hour })
	asker.awaitMembers(1, 0)
	testutil.Check(t, asker.client.Announce(t.Context(), proto.Record{}))
	testutil.Check(t, asker.exchangeAll(asker.roster.others(false)[0]))
	testutil.Equal(t, "the records on a host that has its chunks", lender.splits(), 0)
}

func TestAnExchangeEndsBetweenFullHosts(t *testing.T) {
	asker, lender, _, _, _ := pair(t, func(o *Options) { o.tuning.beat = time.Hour })
	asker.awaitMembers(1, 0)
	for split := range proto.MaxSplits {
		testutil.Check(t, asker.client.Announce(t.Context(), proto.Record{Split: fmt.Sprint("a", split)}))
		testutil.Check(t, lender.client.Announce(t.Context(), proto.Record{Split: fmt.Sprint("l", split)}))
	}
	testutil.Check(t, asker.exchangeOne(asker.roster.others(false)[0], proto.Stem{}))
	for _, r := range testutil.Must(lender.client.Records(t.Context(), proto.Stem{}))(t).List {
		testutil.Equal(t, "whose record the lender keeps", r.Split[0], 'l')
	}
}

func TestABadRecordFromAPeerIsIgnored(t *testing.T) {
	asker, lender, _, _, _ := pair(t, func(*Options) {})
	sound, other := format.EncodeRecord(&proto.Record{Split: "s"}), proto.Stem{1}
	send := func(stem, record []byte) error {
		_, err := asker.ask(t.Context(), asker.roster.others(false)[0], message{Verb: verbRecords, Stem: stem, Record: record})
		return err
	}
	testutil.WantWords(t, fmt.Sprint(send([]byte{0}, sound)), "a stem of 1 bytes")
	testutil.Check(t, send(make([]byte, 8), sound[:len(sound)-1]))
	testutil.Check(t, send(other[:], sound))
	testutil.Equal(t, "splits", lender.splits(), 0)
	testutil.Check(t, send(make([]byte, 8), sound))
	testutil.Equal(t, "splits", lender.splits(), 1)
}
