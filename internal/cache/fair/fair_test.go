package fair

import (
	"strings"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

type job struct {
	name  string
	place Place[*job]
}

func TestPartiesTakeTurnsAndKeepThem(t *testing.T) {
	var line Line[byte, *job]
	for name := range strings.FieldsSeq("a1 a2 a3 a4 s1 s2 b1 c1 c2") {
		j := &job{name: name}
		line.Join(name[0], j, &j.place)
		line.Join(name[0], j, &j.place)
	}
	var order []string
	// Party s is stuck, and there is room for only two at a time.
	for range 4 {
		room := 2
		line.Serve(func(j *job) {
			if j.name[0] != 's' && room > 0 {
				room--
				order = append(order, j.name)
				j.place.Leave()
			}
		})
	}
	testutil.Equal(t, "order", strings.Join(order, " "), "a1 b1 c1 a2 c2 a3 a4")
	testutil.Equal(t, "left", line.Len(), 2)
	testutil.Equal(t, "the stuck party's first", line.Head('s').name, "s1")
}

func TestOthersMayOverdrawWhatOneHasTaken(t *testing.T) {
	b := Budget[int]{Limit: Amount{Parts: 100, Bytes: 16}}
	var taken []int64
	for party := range 4 {
		for b.Admits(party, 1) {
			b.Take(party, 1)
		}
		taken = append(taken, b.UsedBy(party).Bytes)
	}
	testutil.Equal(t, "what four parties get", [4]int64(taken), [4]int64{16, 4, 1, 0})

	b = Budget[int]{Limit: b.Limit}
	testutil.Equal(t, "a first part, however large", b.Admits(0, 99), true)
	b.Take(0, 99)
	testutil.Equal(t, "a second, of the same party and of another", [2]bool{b.Admits(0, 1), b.Admits(1, 99)}, [2]bool{false, true})
	b.Give(0, 99)
	testutil.Equal(t, "what is left", b.Used() == Amount{} && len(b.by) == 0, true)
}
