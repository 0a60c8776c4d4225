package peers

import (
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/testutil"
)

// It cannot be -trace, with which go test overwrites the file.
var requestsFlag = flag.String("requests", "", "a trace in Mooncake's format, for TestAThousandHosts")

const (
	// A replay's hosts have room for groupChunks between them, but each for the longest prompt.
	groupChunks, leastHostChunks = 30_000, 256
	// lease is how long a dead host stays in etcd. A restart takes twice as long.
	lease = 10 * time.Second
)

// A replay sends each prompt to any running host, which loads what it can and stores the rest.
type replay struct {
	hosts, few int
	// restarting has a tenth of the hosts off at all times, another at each restart.
	restarting bool
	// gap is the time between prompts.
	gap     time.Duration
	prompts [][]proto.Key
}

// An outcome counts the chunks that came from beyond their hosts, and those that asking everyone would have found when their lookups began.
type outcome struct {
	traffic
	prompts, ownHits, peerHits, possible, mostLinks int
}

func (o outcome) share() float64              { return float64(o.peerHits) / float64(o.possible) }
func (o outcome) perLookup(count int) float64 { return float64(count) / float64(o.prompts) }

func (o outcome) String() string {
	return fmt.Sprintf("%.1f messages and %.1f of notices for each lookup; %d hits at peers, %.4f of asking everyone; %d hits in all; %d links at most",
		o.perLookup(o.lookups), o.perLookup(o.notices), o.peerHits, o.share(), o.ownHits+o.peerHits, o.mostLinks)
}

func (r replay) run(t *testing.T) (o outcome) {
	synctest.Test(t, func(t *testing.T) {
		w, random := newWorld(t, r.hosts, max(groupChunks/r.hosts, leastHostChunks), r.few), rand.New(rand.NewPCG(1, 2))
		var requests sync.WaitGroup
		var off []int
		for i, prompt := range r.prompts {
			if phase := time.Duration(i) * r.gap % (2 * lease); r.restarting && phase == 0 {
				w.start(off...)
				off = random.Perm(r.hosts)[:r.hosts/10]
				w.kill(off...)
			} else if r.restarting && phase == lease {
				w.unlist(off...)
			}
			var m *machine
			for m == nil {
				m = w.machines[random.IntN(r.hosts)]
			}
			requests.Go(func() { m.request(prompt, &o) })
			time.Sleep(r.gap)
		}
		requests.Wait()
		w.mu.Lock()
		defer w.mu.Unlock()
		o.traffic = w.traffic
	})
	t.Log(o)
	return o
}

func (m *machine) request(prompt []proto.Key, o *outcome) {
	var own []bool
	m.mu.Lock()
	for _, key := range prompt {
		if m.copies[key] == 0 {
			break
		}
		own = append(own, m.has[key])
	}
	m.mu.Unlock()
	hits := m.hits(prompt...)
	m.store(prompt[hits:]...)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dead.Load() {
		return
	}
	o.prompts, o.mostLinks = o.prompts+1, max(o.mostLinks, m.mostOpen)
	for i, had := range own {
		switch {
		case had && i < hits:
			o.ownHits++
		case i < hits:
			o.peerHits++
			fallthrough
		default:
			o.possible++
		}
	}
}

// replayInGroups replays prompts on groups of some sizes, in peace and with restarts.
func replayInGroups(t *testing.T, prompts [][]proto.Key, gap time.Duration, sizes ...int) {
	for _, hosts := range sizes {
		for i, least := range []float64{0.97, 0.9} {
			t.Run(fmt.Sprintf("%d/%s", hosts, []string{"steady", "restarting"}[i]), func(t *testing.T) {
				o := replay{hosts: hosts, restarting: i == 1, gap: gap, prompts: prompts}.run(t)
				// Asking everyone takes 18 messages in the smallest group.
				if o.share() < least || o.perLookup(o.lookups) > 10 || o.possible < len(prompts) {
					t.Errorf("want %v of asking everyone, with 10 messages at most", least)
				}
			})
		}
	}
}

func keyOf(id uint64) (key proto.Key) {
	binary.LittleEndian.PutUint64(key[:], id)
	key[len(key)-1] = 1
	return key
}

// chain returns so many keys from one on.
func chain(first, count int) (keys []proto.Key) {
	for id := range count {
		keys = append(keys, keyOf(uint64(first+id)))
	}
	return keys
}

// TestChatsInLargerGroups has chats that all begin alike, each of which goes on from one of the last hundred prompts or is new.
func TestChatsInLargerGroups(t *testing.T) {
	random, prompts := rand.New(rand.NewPCG(3, 4)), [][]proto.Key{chain(0, 1)}
	for i := 1; i < 400; i++ {
		before := prompts[random.IntN(2)*max(0, i-1-random.IntN(100))]
		prompts = append(prompts, slices.Concat(before, chain(10*i, 2+random.IntN(6))))
	}
	replayInGroups(t, prompts, 100*time.Millisecond, 10, 60)
}

// TestAThousandHosts gives the table in docs/reference/performance.md.
func TestAThousandHosts(t *testing.T) {
	if *requestsFlag == "" {
		t.Skip("it needs -requests")
	}
	file := testutil.Must(os.Open(*requestsFlag))(t)
	defer file.Close()
	var prompts [][]proto.Key
	for lines := json.NewDecoder(file); lines.More(); {
		var request struct {
			IDs []uint64 `json:"hash_ids"`
		}
		testutil.Check(t, lines.Decode(&request))
		keys := make([]proto.Key, len(request.IDs))
		for i, id := range request.IDs {
			keys[i] = keyOf(id)
		}
		prompts = append(prompts, keys)
	}
	const gap = 10 * time.Millisecond
	replayInGroups(t, prompts, gap, 10, 100, 1000)
	for _, hosts := range []int{10, 100} {
		t.Run(fmt.Sprintf("%d/everyone", hosts), func(t *testing.T) {
			if o := (replay{hosts: hosts, few: hosts, gap: gap, prompts: prompts}).run(t); o.share() < 0.999 {
				t.Error("asking everyone does not find what the simulation says that it would")
			}
		})
	}
}
