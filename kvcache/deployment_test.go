package kvcache_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/rowtest"
	"github.com/telpher-io/telpher/kvcache"
)

// hybrid has six layers. Its second group has fewer heads, two tensors for each of its layers, and no layer before the fourth.
func hybrid() kvcache.Identity {
	return kvcache.Identity{Model: "hybrid", DataType: "bfloat16", Groups: []kvcache.Group{
		{Layers: []int{0, 1, 2, 4}, Heads: 8, RowBytes: 64, ChunkRows: 48},
		{Layers: []int{3, 3, 5, 5}, Heads: 2, RowBytes: 70, ChunkRows: 24},
	}}
}

// A shape is how an engine is deployed. Its second host, if it has one, has the workers from secondHost on.
type shape struct {
	ranks      int
	stages     []int
	secondHost int
	blockRows  int
	order      rowtest.Order
}

func plainShape(ranks int, stages ...int) shape {
	return shape{ranks: ranks, stages: append([]int{0}, stages...), blockRows: 8, order: rowtest.HeadMajor}
}

func anyShape(random *rand.Rand) shape {
	s := plainShape(1<<random.IntN(4), [][]int{nil, nil, {1}, {4}, {3, 5}, {1, 3}}[random.IntN(6)]...)
	s.blockRows, s.order = []int{1, 3, 4, 8, 12, 24}[random.IntN(6)], rowtest.AnyOrder(random)
	s.secondHost = random.IntN(2) * random.IntN(s.ranks*len(s.stages))
	return s
}

// A deployment is all the workers of an engine. Those of every host use the site's cache.
type deployment struct {
	*site
	shape
	identity kvcache.Identity
	random   *rand.Rand
	queue    *device.Queue
	// hosts has each one's view of the namespace.
	hosts   []*kvcache.Namespace
	workers []*rank
	// tamper, if set, changes what the engine computes.
	tamper func(*rowtest.Chunk)
}

// A rank has memory for each group, unless its stage has none of the group's layers.
type rank struct {
	*kvcache.Worker
	layout kvcache.Layout
	host   int
	places []rowtest.Memory
	memory []device.Memory
}

// A request is some chunks, of which the last may be short. A load leaves out the first chunk's first blocks.
type request struct {
	keys                 []kvcache.Key
	lastRows, firstBlock int
	byLayer              bool
}

const deployedChunks = 6

func (s *site) deploy(identity kvcache.Identity, shape shape) *deployment {
	s.Helper()
	identity.Ranks, identity.Stages = shape.ranks, shape.stages
	d := &deployment{site: s, shape: shape, random: rand.New(rand.NewPCG(3, 4)), queue: testutil.Must(s.device.NewQueue(device.QueueOptions{}))(s)}
	for number := range shape.ranks * len(shape.stages) {
		w := &rank{layout: kvcache.Layout{Stage: number / shape.ranks, Rank: number % shape.ranks}}
		if shape.secondHost > 0 && number >= shape.secondHost {
			w.host = 1
		}
		for _, g := range identity.Groups {
			d.allocate(w, g)
		}
		d.workers, identity.Hosts = append(d.workers, w), append(identity.Hosts, w.host)
	}
	d.identity = identity
	d.reattach()
	return d
}

func (d *deployment) allocate(w *rank, g kvcache.Group) {
	m := rowtest.Memory{
		FirstHead: w.layout.Rank * g.Heads / d.ranks, RowBytes: int(g.RowBytes),
		Counts: [4]int{0, deployedChunks * g.ChunkRows / d.blockRows, max(g.Heads/d.ranks, 1), d.blockRows},
	}
	bounds := append(slices.Clone(d.stages), 1<<16)
	for _, layer := range g.Layers {
		if layer < bounds[w.layout.Stage] {
			m.FirstLayer++
		} else if layer < bounds[w.layout.Stage+1] {
			m.Counts[rowtest.Layer]++
		}
	}
	m.Arrange(d.order, func() int64 { return 16 * (d.random.Int64N(4) / 3) })
	memory := testutil.Must(d.device.Alloc(device.Local, max(m.Bytes, 1)))(d)
	var tensors []kvcache.Tensor
	for i := range m.Counts[rowtest.Layer] {
		tensors = append(tensors, kvcache.Tensor{
			Memory: testutil.Must(memory.Slice(m.Tensor(i)))(d), BlockRows: d.blockRows,
			Stride: m.Strides[rowtest.Block], HeadStride: m.Strides[rowtest.Head], RowStride: m.Strides[rowtest.Row],
		})
	}
	w.places, w.memory, w.layout.Groups = append(w.places, m), append(w.memory, memory), append(w.layout.Groups, tensors)
}

// reattach attaches the same tensors to the site's current cache.
func (d *deployment) reattach() {
	d.Helper()
	d.hosts = nil
	for _, w := range d.workers {
		if identity := d.identity; w.host == len(d.hosts) {
			identity.Host = w.host
			d.hosts = append(d.hosts, testutil.Must(d.cache.Namespace(identity))(d))
		}
		w.Worker = testutil.Must(d.hosts[w.host].Attach(w.layout))(d)
	}
}

// chunks places a request in scattered blocks of each group that a worker has.
func (d *deployment) chunks(w *rank, r request) (chunks []kvcache.Chunk) {
	for g, group := range d.identity.Groups {
		free := d.random.Perm(w.places[g].Counts[rowtest.Block])
		for i := 0; i < len(r.keys) && len(w.layout.Groups[g]) > 0; i++ {
			c, blocks := kvcache.Chunk{Key: r.keys[i], Group: g}, group.ChunkRows/d.blockRows
			if i == len(r.keys)-1 && r.lastRows > 0 {
				c.Rows, blocks = r.lastRows, (r.lastRows+d.blockRows-1)/d.blockRows
			}
			if i == 0 {
				c.FirstBlock = r.firstBlock % blocks
			} else {
				c.Parent = r.keys[i-1]
			}
			c.Blocks, free = free[c.FirstBlock:blocks], free[blocks:]
			chunks = append(chunks, c)
		}
	}
	return chunks
}

// image returns what a group's memory holds when chunks are in it, and filler everywhere else.
func (d *deployment) image(w *rank, g int, chunks []kvcache.Chunk, filler byte) []byte {
	image, group := bytes.Repeat([]byte{filler}, int(w.memory[g].Size())), d.identity.Groups[g]
	for _, c := range chunks {
		if c.Group != g {
			continue
		}
		// Half of all chunks are random bytes, which are stored plain.
		whole := rowtest.NewChunk(len(group.Layers), group.Heads, group.ChunkRows, int(group.RowBytes), codec.Type(c.Key[0]&1), binary.LittleEndian.Uint64(c.Key[8*g:]))
		if d.tamper != nil {
			d.tamper(whole)
		}
		rows := group.ChunkRows
		if c.Rows != 0 {
			rows = c.Rows
		}
		w.places[g].Put(image, whole, c.FirstBlock, c.Blocks, rows)
	}
	return image
}

func (d *deployment) compute(w *rank, chunks []kvcache.Chunk, filler byte) {
	for g, memory := range w.memory {
		testutil.Check(d, d.queue.Write(d.Context(), memory, d.image(w, g, chunks, filler)))
	}
}

// store has some workers, or by default all, store a request. Their other rows hold what no load may bring.
func (d *deployment) store(r request, workers ...*rank) {
	d.Helper()
	if r.firstBlock = 0; workers == nil {
		workers = d.workers
	}
	for _, w := range workers {
		chunks := d.chunks(w, r)
		d.compute(w, chunks, ^byte(poison))
		testutil.Must(testutil.Must(w.Store(d.Context(), chunks, kvcache.JobOptions{Wait: true}))(d).Wait(d.Context()))(d)
	}
}

// tryLoad fails unless every worker gets exactly the request's rows.
func (d *deployment) tryLoad(r request, workers ...*rank) error {
	if workers == nil {
		workers = d.workers
	}
	for _, w := range workers {
		chunks := d.chunks(w, r)
		d.compute(w, nil, poison)
		job := testutil.Must(w.Load(d.Context(), chunks, kvcache.JobOptions{ByLayer: r.byLayer}))(d)
		// The queue reads the rows before the job is known to be done.
		testutil.Check(d, job.WaitLayer(d.Context(), d.queue, 5))
		var wrong error
		for g, memory := range w.memory {
			got := make([]byte, memory.Size())
			if testutil.Check(d, d.queue.Read(d.Context(), got, memory)); !bytes.Equal(got, d.image(w, g, chunks, poison)) {
				wrong = fmt.Errorf("stage %d, rank %d, group %d holds wrong bytes", w.layout.Stage, w.layout.Rank, g)
			}
		}
		if _, err := job.Wait(d.Context()); err != nil {
			return err
		} else if wrong != nil {
			return wrong
		}
	}
	return nil
}

// hits returns how many leading keys a host finds.
func (d *deployment) hits(host int, keys []kvcache.Key) int {
	d.Helper()
	return testutil.Must(d.hosts[host].Lookup(d.Context(), keys, kvcache.LookupOptions{}))(d).Prefix
}

// serve looks a request up on every host, and loads it.
func (d *deployment) serve(r request) error {
	for host := range d.hosts {
		if hits := d.hits(host, r.keys); hits != len(r.keys) {
			return fmt.Errorf("host %d finds %d of %d chunks", host, hits, len(r.keys))
		}
	}
	return d.tryLoad(r)
}
