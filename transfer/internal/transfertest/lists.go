package transfertest

import (
	"cmp"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
)

var wholeList transfer.Selection

func lists(r *rig) {
	m := newModel(r)
	here, there := m.pair(64 << 10)
	pages := func(b buffer, count int) []transfer.Span { return spans(b.Span(0, 4100).Strided(count, 4200)) }
	for name, c := range map[string]struct {
		local, remote []transfer.Span
		chosen        transfer.Selection
	}{
		"empty":            {},
		"plain":            {local: spans(here.Span(9000, 70), here.Span(1, 5000)), remote: spans(there.Span(7, 70), there.Span(20000, 5000))},
		"neighbours":       {local: spans(here.Span(0, 8), here.Span(8, 0), here.Span(8, 8)), remote: spans(there.Span(8, 8), there.Span(16, 8))},
		"strided":          {local: spans(here.Span(5, 33).Strided(400, 40)), remote: spans(there.Span(1, 33).Strided(400, 129))},
		"cut apart":        {local: spans(here.Span(0, 6).Strided(700, 16)), remote: spans(there.Span(3, 7).Strided(500, 9), there.Span(9000, 700))},
		"by index":         {pages(here, 15), pages(there, 9), transfer.Selection{Local: []int{14, 0, 1, 7}, Remote: []int{3, 7, 8, 0}}},
		"one side whole":   {pages(here, 15), pages(there, 2), transfer.Selection{Local: []int{11, 5}}},
		"nothing selected": {pages(here, 15), pages(there, 15), transfer.Selection{Local: []int{}, Remote: []int{}}},
	} {
		r.within(name, func() {
			list := r.prepare(c.local, c.remote)
			defer list.Close()
			for round, d := range []direction{toRemote, toLocal, toRemote, toLocal} {
				source, _ := ends(d, here, there)
				m.refill(source, 50+round)
				m.post(d, list, c.local, c.remote, c.chosen)
			}
		})
	}
	uneven := r.prepare(pages(here, 15), pages(there, 9))
	for _, bad := range []transfer.Selection{
		{}, {Local: []int{0, 15}, Remote: []int{0, 1}}, {Local: []int{0}, Remote: []int{-1}}, {Local: []int{0, 1}, Remote: []int{0}},
	} {
		r.fails(uneven.Put(r.ctx, bad, quietly).Wait(r.ctx), transfer.ErrInvalid)
	}
	m.verify()
}

// longSelections are those that a GPU expands by itself.
func longSelections(r *rig) {
	const locals, remotes, count = 400, 310, 300
	m, random := newModel(r), rand.New(rand.NewPCG(7, 8))
	onHost := devicetest.Open(r.T, "host")
	for _, pageBytes := range []int64{24, 8<<10 + 3} {
		here, there := m.pair(locals * (pageBytes + 8))
		other := m.create(r.there, r.setup.Memory, there.Size())
		local := spans(here.Span(5, pageBytes).Strided(locals, pageBytes+7))
		remote := spans(there.Span(0, pageBytes).Strided(remotes/2, pageBytes), other.Span(2, pageBytes).Strided(remotes/2, pageBytes+1))
		list, dev := r.prepare(local, remote), devicetest.Open(r.T, cmp.Or(r.setup.Memory.Driver, "host"))
		// The last round is as the first, but by then the list has its pages on the device.
		for round, d := range []direction{toRemote, toLocal, toRemote, toLocal, toRemote, toLocal, toRemote} {
			source, _ := ends(d, here, there)
			m.refill(source, 90+round)
			chosen := transfer.Selection{Local: random.Perm(locals)[:count], Remote: random.Perm(remotes)[:count]}
			if round == 4 || round == 5 {
				chosen = transfer.Selection{Local: random.Perm(locals)[:remotes]}
			}
			posted := chosen
			if round%2 == 1 || round == 2 {
				posted.Local, posted.LocalOn = nil, r.indicesOn(dev, chosen.Local)
			}
			if round == 2 || round == 3 {
				posted.Remote, posted.RemoteOn = nil, r.indicesOn([]*device.Device{dev, onHost}[round-2], chosen.Remote)
			}
			r.check(d.postList(r.ctx, list, posted).Wait(r.ctx))
			m.apply(d, local, remote, chosen)
			m.verify()
		}
		m.refill(here, 99)
		good := random.Perm(count)
		for _, index := range []int{remotes, -1, 1 << 32} {
			bad := slices.Concat(good[1:], []int{index})
			r.fails(list.Put(r.ctx, transfer.Selection{Local: good, Remote: bad}, quietly).Wait(r.ctx), transfer.ErrInvalid)
			r.fails(list.Put(r.ctx, transfer.Selection{Local: good, RemoteOn: r.indicesOn(dev, bad)}, quietly).Wait(r.ctx), transfer.ErrInvalid)
		}
		on := r.indicesOn(dev, good)
		for _, bad := range []transfer.Selection{
			{Local: good, LocalOn: on, Remote: good}, {LocalOn: on, Remote: good[1:]}, {LocalOn: testutil.Must(on.Slice(4, 8))(r), Remote: good[:1]},
		} {
			r.fails(list.Put(r.ctx, bad, quietly).Wait(r.ctx), transfer.ErrInvalid)
		}
		r.check(list.Put(r.ctx, transfer.Selection{LocalOn: testutil.Must(on.Slice(0, 0))(r), Remote: []int{}}, quietly).Wait(r.ctx))
		r.check(on.Free())
		r.fails(list.Put(r.ctx, transfer.Selection{LocalOn: on, Remote: good}, quietly).Wait(r.ctx), transfer.ErrClosed)
		m.verify()
	}
}

func (r *rig) indicesOn(dev *device.Device, indices []int) device.Memory {
	var words []byte
	for _, index := range indices {
		words = binary.NativeEndian.AppendUint64(words, uint64(index))
	}
	on, queue := testutil.Must(dev.Alloc(device.Local, int64(len(words))))(r), testutil.Must(dev.NewQueue(device.QueueOptions{}))(r)
	defer queue.Close()
	r.check(queue.Write(r.ctx, on, words))
	return on
}

// mixedList takes whichever path is best for each pair of its regions.
func mixedList(r *rig) {
	r.endpoint = r.connect(r.there.address, "")
	m, kinds := newModel(r), []Memory{r.setup.Memory, Heap, Shared, File, Device("host")}
	var local, remote []transfer.Span
	for i := range len(kinds) * len(kinds) {
		local = append(local, m.create(r.here, kinds[i%len(kinds)], 16<<10).Span(1, 1000).Strided(12, 1100))
		remote = append(remote, m.create(r.there, kinds[i/len(kinds)], 16<<10).Span(2, 3000).Strided(4, 4000))
	}
	list, random := r.prepare(local, remote), rand.New(rand.NewPCG(3, 5))
	m.post(toRemote, list, local, remote, wholeList)
	m.post(toLocal, list, local, remote, transfer.Selection{Local: random.Perm(12 * len(local)), Remote: random.Perm(4 * len(remote))})
	m.post(toRemote, list, local, remote, wholeList)
}

func listAtOnce(r *rig) {
	const pages, pageBytes = 64, 4096
	m := newModel(r)
	here, there := m.pair(2 * pages * pageBytes)
	local, remote := spans(here.Span(0, pageBytes).Strided(pages, 2*pageBytes)), spans(there.Span(100, pageBytes).Strided(pages, pageBytes+1))
	list := r.prepare(local, remote)
	for _, d := range directions {
		// The indices are the caller's again when the post returns.
		chosen := transfer.Selection{Local: []int{0}, Remote: []int{0}}
		for page := range pages {
			chosen.Local[0], chosen.Remote[0] = page, page*5%pages
			d.postList(r.ctx, list, chosen)
			m.apply(d, local, remote, chosen)
		}
		r.check(r.endpoint.Flush(r.ctx).Wait(r.ctx))
		m.verify()
		m.refill(there, 60)
	}
	if r.setup.Memory == Heap {
		// The race detector would report that several requests write the same bytes, but watches only the heap.
		remote[0].Key = m.create(r.there, Shared, there.Size()).Key
		list = r.prepare(local, remote)
	}
	for range 16 {
		list.Put(r.ctx, wholeList, quietly)
	}
	list.Close()
	r.check(r.endpoint.Flush(r.ctx).Wait(r.ctx))
	m.apply(toRemote, local, remote, wholeList)
	m.verify()
}

func listAfterReconnect(r *rig) {
	relay := NewRelay(r.T, r.there.address)
	r.endpoint = r.connect(relay.Address, r.setup.Path)
	m := newModel(r)
	here, there := m.pair(64 << 10)
	local, remote := spans(here.Span(0, 100).Strided(300, 200)), spans(there.Span(0, 300).Strided(100, 512))
	list := r.prepare(local, remote)
	for round := range 3 {
		m.refill(here, 70+round)
		m.post(toRemote, list, local, remote, wholeList)
		before := relay.Connections()
		relay.Sever()
		// A mapped path works on until the loss is noticed.
		if !eventually(func() bool {
			err := list.Put(r.ctx, wholeList, transfer.PostOptions{Notify: []byte{}}).Wait(r.ctx)
			r.fails(err, nil, transfer.ErrUnreachable)
			return err == nil && relay.Connections() > before || r.Failed()
		}) {
			r.Fatal("the endpoint did not connect again")
		}
	}
	m.verify()
}

func listLifetime(r *rig) {
	for want, end := range map[error]func(local, remote buffer){
		transfer.ErrClosed: func(local, _ buffer) { r.here.must(deregister{Block: local.id}) },
		transfer.ErrStale:  func(_, remote buffer) { r.there.must(deregister{Block: remote.id}) },
	} {
		local, remote := r.pair(4096)
		list := r.prepare(spans(local.all()), spans(remote.all()))
		end(local, remote)
		r.fails(list.Put(r.ctx, wholeList, quietly).Wait(r.ctx), want)
		r.fails(list.Get(r.ctx, transfer.Selection{Local: []int{0}}, quietly).Wait(r.ctx), want)
		list.Close()
		list.Close()
		r.fails(list.Put(r.ctx, wholeList, quietly).Wait(r.ctx), transfer.ErrClosed)
		local.holds(localSeed)
		remote.holds(remoteSeed)
	}
}

// manyDescriptors checks the bytes, and that posting does not wait for the peer. The rate is a benchmark's business.
func manyDescriptors(r *rig) {
	count := 100_000
	if driver := r.setup.Memory.Driver; r.setup.Memory == File || driver == "opencl" || driver == "cuda" && r.setup.Path == transfer.UCX {
		count /= 10 // Each descriptor is a call there.
	}
	const size, pitch = 24, 32
	m := newModel(r)
	here, there := m.pair(int64(count) * pitch)
	local, remote := spans(here.Span(8, size).Strided(count, pitch)), make([]transfer.Span, count)
	for i, slot := range rand.New(rand.NewPCG(1, 1)).Perm(count) {
		remote[i] = there.Span(int64(slot)*pitch, size)
	}
	list := r.prepare(local, remote)
	for _, d := range directions {
		if r.setup.Peer == OtherProcess {
			r.there.stop()
		}
		request := d.postList(r.ctx, list, wholeList)
		if r.setup.Peer == OtherProcess {
			r.there.resume()
		}
		r.check(request.Wait(r.ctx))
		m.apply(d, local, remote, wholeList)
		m.verify()
		m.refill(there, 80)
	}
}
