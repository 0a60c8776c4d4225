package kerneltest

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// A model makes random scripts, and keeps what their areas should hold afterwards.
type model struct {
	*rig
	random                *rand.Rand
	areas                 map[transfer.Key]*area
	local, remote, inline []transfer.Span
}

var sizes = []int64{0, 1, 3, 15, 16, 17, 100, 250, 256, 4096, 4099, 16 << 10, 70_001}

func (m *model) bytes(s transfer.Span) []byte { return m.areas[s.Key].want[s.Offset:][:s.Size] }

// addPairs lays descriptors of every size at all kinds of relative alignment. Remote ones overlap, if allowed.
func (m *model) addPairs(local, remote *area, overlap bool) {
	var here, there int64
	for i := range 2 * len(sizes) {
		size := sizes[i%len(sizes)]
		here, there = here+m.random.Int64N(40), there+m.random.Int64N(40)
		there += (here - there) & []int64{0, 3, 15}[i%3]
		m.local, m.remote = append(m.local, local.Span(here, size)), append(m.remote, remote.Span(there, size))
		if here += size; overlap && i%2 == 0 {
			size /= 2
		}
		there += size
	}
}

func (m *model) move(toPeer bool, index int, offset, size int64) {
	to, from := m.bytes(m.remote[index]), m.bytes(m.local[index])
	if !toPeer {
		to, from = from, to
	}
	copy(to[offset:][:size], from[offset:])
}

// moveStep picks one of the four ways to put or get. Lists need descriptors that do not overlap.
func (m *model) moveStep(toPeer, lists bool, place int) (s step) {
	index, form := m.random.IntN(len(m.local)), m.random.IntN(2)
	if lists {
		form = m.random.IntN(4)
	}
	size := m.local[index].Size
	switch form {
	case 0:
		s = step{call: put, index: uint32(index)}
		m.move(toPeer, index, 0, size)
	case 1:
		offset := m.random.Int64N(size + 1)
		size = m.random.Int64N(size - offset + 1)
		s = step{call: putPart, index: uint32(index), offset: uint64(offset), amount: uint64(size)}
		m.move(toPeer, index, offset, size)
	default:
		chosen := m.random.Perm(len(m.local))
		if form == 2 {
			chosen = chosen[:m.random.IntN(12)]
		}
		var indices []uint32
		for _, index := range chosen {
			indices = append(indices, uint32(index))
			m.move(toPeer, index, 0, m.local[index].Size)
		}
		if s = m.list(putList, place, indices...); form == 3 {
			s = step{call: putAll}
		}
	}
	if !toPeer {
		s.call += get - put
	}
	return s
}

// inlineStep writes to the first inline descriptor, or signals the second.
func (m *model) inlineStep() step {
	value, word := m.random.Uint64(), uint64(m.random.IntN(4)*8)
	if m.random.IntN(2) == 0 {
		to := m.bytes(m.inline[1])[word:]
		binary.LittleEndian.PutUint64(to, binary.LittleEndian.Uint64(to)+value)
		return step{call: signal, index: 1, offset: word, amount: value}
	}
	width := 1 << m.random.IntN(4)
	offset := word + uint64(m.random.IntN(8/width)*width)
	copy(m.bytes(m.inline[0])[offset:][:width], binary.LittleEndian.AppendUint64(nil, value))
	return step{call: write, offset: offset, amount: value, count: uint32(width)}
}

// A layout says where the second pair of regions and the signals are. The first pair is always the device's own memory.
type layout struct {
	name                   string
	local, remote, signals Allocation
}

var layouts = []layout{
	{name: "device"},
	{"pinned-and-managed", Allocation{Kind: device.Pinned}, Allocation{Kind: device.Managed}, Allocation{Kind: device.Pinned}},
	{"plain", Allocation{}, Allocation{Plain: true}, Allocation{}},
}

func sized(a Allocation, size int64) Allocation {
	a.Size, a.Access = size, transfer.ReadWrite
	return a
}

func (r *rig) testMoves(t *testing.T, l level, where layout, overlap bool) {
	const size = 256 << 10
	seed := rand.NewChaCha8([32]byte{byte(l.threads), byte(len(where.name))})
	areas := []*area{
		r.local(t, open(size)), r.remote(t, open(size)),
		r.local(t, sized(where.local, size)), r.remote(t, sized(where.remote, size)), r.remote(t, sized(where.signals, 64)),
	}
	m := &model{rig: r, random: rand.New(seed), areas: map[transfer.Key]*area{}}
	for _, a := range areas {
		m.areas[a.Key] = a
	}
	m.addPairs(areas[0], areas[1], overlap)
	m.addPairs(areas[2], areas[3], overlap)
	// Values share their bytes with the first pairs, so that puts and writes have to keep their order.
	m.inline = []transfer.Span{areas[1].Span(128, 32), areas[4].Span(16, 32)}
	request, handle := r.prepare(t, m.local, m.remote, m.inline, transfer.KernelOptions{Channels: 3, RingCommands: 16})
	mapped := where.name == "device" || !r.onGPU() && (r.nearby || where.name != "plain")
	if want := mapped && r.path == ""; request.Direct() != want {
		t.Errorf("Direct is %v, want %v", request.Direct(), want)
	}
	for round := range 4 {
		r.scramble(t, seed, areas...)
		var steps []step
		for toPeer := round%2 == 0; len(steps) < 24; {
			if steps = append(steps, m.moveStep(toPeer, !overlap || !toPeer, len(steps))); toPeer {
				steps = append(steps, m.inlineStep())
			}
		}
		steps = append(steps, step{call: flush}, step{call: poll})
		for i := range steps {
			steps[i].channel = uint32(round % 3)
		}
		r.expect(t, launch{handle: handle, level: l, steps: steps})
		r.verify(t, areas...)
	}
	testutil.Check(t, request.Close(t.Context()))
}

func TestEveryCallMovesTheRightBytes(t *testing.T) {
	each(t, []way{direct, proxy, nearDirect, overUCX}, func(t *testing.T, r *rig) {
		for _, where := range layouts {
			t.Run(where.name, func(t *testing.T) {
				r.eachLevel(t, func(t *testing.T, l level) { r.testMoves(t, l, where, false) })
			})
		}
		t.Run("the later write wins", func(t *testing.T) {
			r.eachLevel(t, func(t *testing.T, l level) { r.testMoves(t, l, layouts[0], true) })
		})
	})
}

// The peer is stopped at first, so that one batch has more signal words than a frame takes, in two regions.
func TestEachPutCanHaveASignalWordOfItsOwn(t *testing.T) {
	const words = 3 * memory.MaxSums
	each(t, []way{proxy, overUCX}, func(t *testing.T, r *rig) {
		source, target := r.local(t, open(words*8)), r.remote(t, open(words*8))
		flags := []*area{r.remote(t, open(words*8)), r.remote(t, sized(Allocation{Plain: true}, words*8))}
		r.scramble(t, rand.NewChaCha8([32]byte{}), source, flags[0], flags[1])
		request, handle := r.prepare(t, source.whole(), target.whole(), append(flags[0].whole(), flags[1].whole()...), transfer.KernelOptions{RingCommands: 1 << 14})
		var steps []step
		for i := range uint64(words) {
			region, delta := uint32(i/5%2), i<<32|1
			steps = append(steps, step{call: putPart, offset: 8 * i, amount: 8}, step{call: signal, index: region, offset: 8 * i, amount: delta})
			view[uint64](flags[region].want)[i] += delta
		}
		r.stopPeer(t)
		r.expect(t, launch{handle: handle, level: levels[0], steps: steps})
		testutil.Check(t, cmp.Or(r.process.Process.Signal(syscall.SIGCONT), request.Flush(t.Context())))
		copy(target.want, source.want)
		r.verify(t, target, flags[0], flags[1])
	})
}

func TestALongPutIsWhole(t *testing.T) {
	each(t, []way{nearDirect, nearProxy}, func(t *testing.T, r *rig) {
		const size = 7<<20 + 5
		local, remote := r.local(t, open(size+3)), r.remote(t, open(size+19))
		_, handle := r.prepare(t, []transfer.Span{local.Span(3, size)}, []transfer.Span{remote.Span(19, size)}, nil, transfer.KernelOptions{})
		r.eachLevel(t, func(t *testing.T, l level) {
			r.scramble(t, rand.NewChaCha8([32]byte{byte(l.threads)}), local)
			copy(remote.want[19:], local.want[3:])
			r.expect(t, launch{handle: handle, level: l, steps: []step{{call: put}, {call: flush}}})
			r.verify(t, remote)
		})
	})
}

func TestTheHostPostsTheSameRequest(t *testing.T) {
	each(t, []way{nearDirect, nearProxy}, func(t *testing.T, r *rig) {
		local, remote, random := r.local(t, open(4096)), r.remote(t, open(4096)), rand.NewChaCha8([32]byte{})
		halves := func(a *area) []transfer.Span { return []transfer.Span{a.Span(0, 2048).Strided(2, 2048)} }
		request, handle := r.prepare(t, halves(local), halves(remote), nil, transfer.KernelOptions{})
		r.scramble(t, random, local)
		testutil.Check(t, request.Put(t.Context(), transfer.Selection{}, transfer.PostOptions{}).Wait(t.Context()))
		copy(remote.want, local.want)
		r.verify(t, remote)

		r.scramble(t, random, remote)
		testutil.Check(t, request.Get(t.Context(), transfer.Selection{Local: []int{1}, Remote: []int{1}}, transfer.PostOptions{}).Wait(t.Context()))
		copy(local.want[2048:], remote.want[2048:])
		// The kernel ends with its put in flight, and the host awaits it.
		r.expect(t, launch{handle: handle, level: levels[0], steps: []step{{call: put}}})
		testutil.Check(t, request.Flush(t.Context()))
		copy(remote.want[:2048], local.want)
		r.verify(t, local, remote)
	})
}
