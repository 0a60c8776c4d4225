package replay

import (
	"bytes"
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

const (
	poison = 0xa5
	// A goroutine is worth starting for this much filling or checking.
	shareBytes = 1 << 20
)

// A rank stands in for one GPU process of an LLM server. Its tensors lie one after
// another in one allocation, and pinned memory mirrors them for filling and checking.
type rank struct {
	shape          Shape
	contentRank    int
	exponents      *exponents
	worker         *kvcache.Worker
	queue          *device.Queue
	memory, mirror device.Memory
	tensorBytes    int64
	random         *rand.Rand

	// chunks are those of the current job. blocks has their blocks in order, and then some that must stay untouched.
	chunks []kvcache.Chunk
	blocks []int
}

// newRank makes room for jobs of up to maxChunks. Closing the cache and then the device releases it.
func newRank(dev *device.Device, namespace *kvcache.Namespace, shape Shape, number, maxChunks int) (r *rank, err error) {
	r = &rank{shape: shape, contentRank: number % shape.Parts(shape.Ranks), random: rand.New(rand.NewPCG(uint64(number), 0))}
	r.exponents = newExponents(shape.Model.Codec())
	r.tensorBytes = int64(r.blocksFor(maxChunks)) * shape.PageBytes
	size := r.tensorBytes * int64(shape.Tensors)
	if r.memory, err = dev.Alloc(device.Local, size); err != nil {
		return nil, fmt.Errorf("allocating the tensors of rank %d: %w", number, err)
	}
	if r.mirror, err = dev.Alloc(device.Pinned, size); err != nil {
		return nil, fmt.Errorf("allocating host memory for rank %d: %w", number, err)
	}
	if r.queue, err = dev.NewQueue(device.QueueOptions{}); err != nil {
		return nil, err
	}
	tensors := make([]kvcache.Tensor, shape.Tensors)
	for i := range tensors {
		if tensors[i].Memory, err = r.memory.Slice(int64(i)*r.tensorBytes, r.tensorBytes); err != nil {
			return nil, err
		}
	}
	r.worker, err = namespace.Attach(kvcache.Layout{Rank: number, Groups: [][]kvcache.Tensor{tensors}})
	return r, err
}

func (r *rank) blocksFor(chunks int) int {
	used := chunks * r.shape.ChunkBlocks
	return used + used/8 + 1
}

// place scatters chunks over the first blocks, so that a short job costs little to copy and check.
func (r *rank) place(chunks []kvcache.Chunk) {
	r.blocks = r.random.Perm(r.blocksFor(len(chunks)))
	r.chunks = append(r.chunks[:0], chunks...)
	for i := range r.chunks {
		r.chunks[i].Blocks = r.blocks[i*r.shape.ChunkBlocks:][:r.shape.ChunkBlocks]
	}
}

// poison overwrites the job's blocks on the device, so that only a load can make them right.
func (r *rank) poison(ctx context.Context) error {
	ranges, err := r.inUse(r.memory)
	for i := 0; i < len(ranges) && err == nil; i++ {
		err = r.queue.Fill(ranges[i], []byte{poison})
	}
	if err != nil {
		return err
	}
	return r.queue.Sync(ctx)
}

// fill puts what the job's keys must hold into their blocks on the device.
func (r *rank) fill(ctx context.Context) error {
	r.inShares(func(tensor, position int, page []byte, _ *[compareBytes]byte) {
		switch {
		case position >= len(r.chunks)*r.shape.ChunkBlocks:
		case r.shape.Compressed:
			r.exponents.fill(r.content(tensor, position), page)
		default:
			r.content(tensor, position).fill(page)
		}
	})
	return r.copy(ctx, r.memory, r.mirror)
}

// check sets wrong[i] if chunk i does not hold what its key must, and reports whether other blocks were written to.
// A page may have been stored by a run with compression or without.
func (r *rank) check(ctx context.Context, wrong []atomic.Bool) (strayed bool, err error) {
	if err := r.copy(ctx, r.mirror, r.memory); err != nil {
		return false, err
	}
	var stray atomic.Bool
	r.inShares(func(tensor, position int, page []byte, scratch *[compareBytes]byte) {
		if i := position / r.shape.ChunkBlocks; i >= len(r.chunks) {
			if bytes.Count(page, []byte{poison}) != len(page) {
				stray.Store(true)
			}
		} else if c := r.content(tensor, position); !c.matches(page, scratch) && !r.exponents.matches(c, page, scratch) {
			wrong[i].Store(true)
		}
	})
	return stray.Load(), nil
}

// content returns what a tensor must hold in the block at this position of r.blocks.
func (r *rank) content(tensor, position int) content {
	n := r.shape.ChunkBlocks
	return contentOf(r.chunks[position/n].Key, r.contentRank).page(tensor*n+position%n, r.shape.PageBytes)
}

// inShares visits the mirror's page of each tensor for each position in r.blocks, on as many cores as pays.
func (r *rank) inShares(visit func(tensor, position int, page []byte, scratch *[compareBytes]byte)) {
	mirror, pageBytes := r.mirror.Bytes(), r.shape.PageBytes
	pages := len(r.blocks) * r.shape.Tensors
	shares := min(runtime.GOMAXPROCS(0), int(int64(pages)*pageBytes/shareBytes)+1)
	work := func(share int) {
		scratch := new([compareBytes]byte)
		for i := share * pages / shares; i < (share+1)*pages/shares; i++ {
			tensor, position := i/len(r.blocks), i%len(r.blocks)
			visit(tensor, position, mirror[int64(tensor)*r.tensorBytes+int64(r.blocks[position])*pageBytes:][:pageBytes], scratch)
		}
	}
	var helpers sync.WaitGroup
	for share := 1; share < shares; share++ {
		helpers.Go(func() { work(share) })
	}
	work(0)
	helpers.Wait()
}

// copy copies the job's blocks between the device and the mirror.
func (r *rank) copy(ctx context.Context, to, from device.Memory) error {
	targets, err := r.inUse(to)
	if err != nil {
		return err
	}
	sources, err := r.inUse(from)
	if err != nil {
		return err
	}
	if err := r.queue.CopyBatch(targets, sources); err != nil {
		return err
	}
	return r.queue.Sync(ctx)
}

// inUse returns the range of each tensor that r.blocks cover.
func (r *rank) inUse(memory device.Memory) (ranges []device.Memory, err error) {
	ranges = make([]device.Memory, r.shape.Tensors)
	for i := 0; i < len(ranges) && err == nil; i++ {
		ranges[i], err = memory.Slice(int64(i)*r.tensorBytes, int64(len(r.blocks))*r.shape.PageBytes)
	}
	return ranges, err
}
