package owner

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/policy"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// A counting policy counts the chunks that evictions look at.
type counting struct {
	policy.Policy
	visits int
}

func (c *counting) Evict(mayGo func(uint32) bool) (uint32, bool) {
	return c.Policy.Evict(func(ref uint32) bool { c.visits++; return mayGo(ref) })
}

var shelfOfOne = proto.Shelf{Ranks: 1}

func keyOf(n int) (key proto.Key) {
	binary.LittleEndian.PutUint64(key[:], uint64(n+1))
	return key
}

// storeRange stores chunks in prompts of 100, and returns how many were dropped.
func storeRange(t testing.TB, c *Client, from, to int) (dropped int) {
	for n := from; n < to; n++ {
		request := proto.Request{Lease: uint64(n), Part: proto.Part{Shelf: shelfOfOne, Key: keyOf(n)}, Bytes: proto.PageBytes}
		if n%100 != 0 {
			request.Parent = keyOf(n - 1)
		}
		testutil.Check(t, c.Begin(proto.Batch{Store: true, Requests: []proto.Request{request}}, func(g proto.Grant) { dropped += count(g.Err != nil) }))
		testutil.Check(t, c.End(t.Context(), []proto.Ending{{Lease: request.Lease, Moved: true}}))
	}
	return dropped
}

func TestEvictionCostsTheSameWithHeldChunks(t *testing.T) {
	const chunks, stores = 100_000, 2000
	for _, name := range policy.Names() {
		for title, c := range map[string]struct {
			held, dropped int
			// other has another client store, for whom the holds are cut.
			other bool
		}{"none": {}, "all": {held: chunks, dropped: 2 * stores}, "all but 1000": {held: chunks - 1000}, "all, for another": {held: chunks, other: true}} {
			t.Run(name+"/"+title, func(t *testing.T) {
				o := testutil.Must(Open(t.Context(), Config{Arena: arena.OnHeap(chunks * proto.PageBytes), Policy: name}))(t)
				defer o.Close(t.Context())
				counter, client := &counting{Policy: o.ram.policy}, o.Connect()
				defer client.Close()
				o.ram.policy = counter
				storeRange(t, client, 0, chunks)
				q := proto.Query{Shelves: []proto.Shelf{shelfOfOne}, Each: true, Peek: true, Hold: 1, HoldFor: time.Hour}
				for n := range c.held {
					q.Keys = append(q.Keys, keyOf(n))
				}
				testutil.Must(client.Lookup(t.Context(), q))(t)
				if c.other {
					client = o.Connect()
				}

				// Each held chunk is passed over once at most, and from then on a store looks at its victim and itself.
				dropped := storeRange(t, client, chunks, chunks+stores)
				first := counter.visits
				dropped += storeRange(t, client, chunks+stores, chunks+2*stores)
				t.Logf("the first %d stores looked at %d chunks, and the next at %d", stores, first, counter.visits-first)
				testutil.Equal(t, "the cost is within that", first <= c.held+2*stores && counter.visits-first <= 2*stores, true)
				testutil.Equal(t, "dropped stores", dropped, c.dropped)
				testutil.Check(t, NewAuditor(o).Check(true))
			})
		}
	}
}

func TestSizesOfWhatEachChunkTakes(t *testing.T) {
	testutil.Equal(t, "an entry and a resident", [2]uintptr{unsafe.Sizeof(entry{}), unsafe.Sizeof(resident{})}, [2]uintptr{88, 64})
}

// What the owner is not handed, a simulation cannot replay.
func TestTheCoreTakesNothingFromTheMachine(t *testing.T) {
	forbidden := regexp.MustCompile(`(?m)time\.(Now|Since|Until|Sleep|After|New)|context\.(WithTimeout|WithDeadline|AfterFunc)|^\s*(go|select) |"math/rand|errgroup|\bos\.[A-FH-Z]`)
	for _, pkg := range []string{"owner", "drive", "shared", "policy", "fair", "tier", "format"} {
		for _, path := range testutil.Must(filepath.Glob("../" + pkg + "/*.go"))(t) {
			if found := forbidden.Find(testutil.Must(os.ReadFile(path))(t)); found != nil && !strings.HasSuffix(path, "_test.go") {
				t.Errorf("%s has %q", path, found)
			}
		}
	}
}

func TestMoreRAMLetsMoreTenantsLearn(t *testing.T) {
	const tenants = baseLearning + 4
	o := testutil.Must(Open(t.Context(), Config{Arena: arena.OnHeap(2 * bytesPerLearning), DefaultQuota: proto.Quota{RAMBytes: 2 * proto.PageBytes}}))(t)
	defer o.Close(t.Context())
	c := o.Connect()
	for n := range 4 * tenants {
		part := proto.Part{Shelf: proto.Shelf{Ranks: 1, Tenant: proto.Tenant{1, byte(n / 4)}}, Key: keyOf(n)}
		testutil.Check(t, c.Begin(proto.Batch{Store: true, Requests: []proto.Request{{Lease: uint64(n), Part: part, Bytes: proto.PageBytes}}}, func(proto.Grant) {}))
		testutil.Check(t, c.End(t.Context(), []proto.Ending{{Lease: uint64(n), Moved: true}}))
	}
	testutil.Equal(t, "tenants with the configured policy", o.tenants.learning, baseLearning+2)
}
