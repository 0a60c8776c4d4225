package offload

import (
	"context"
	_ "embed" // for the kernels
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/codec"
)

//go:generate go run github.com/telpher-io/telpher/internal/ptxgen pages.cu
//go:embed pages.ptx
var pagesPTX string

const (
	wordBytes     = 8
	kernelThreads = 256
	// The sample is 4 MiB, in rows of 1,024 elements. pages.cu has these too.
	rowWords, sampleWords = 256, 1 << 19
)

// kvSample compresses as a trained model's bf16 KV does. Its channels repeat with a described workload's rows.
func kvSample(w workload) []byte {
	sample, rowBytes := make([]byte, sampleWords*wordBytes), rowWords*wordBytes
	if w.heads > 0 {
		rowBytes = int(w.rowBytes())
	}
	codec.Generate(sample, codec.BFloat16.ShapeOfRows(rowBytes), 1)
	return sample
}

// pages is a workload's paged tensors on a device: a pool of twice the blocks that
// it moves, of which a random half is stored and the other half loaded into.
type pages struct {
	workload
	data                     data
	ctx                      context.Context
	queue                    *device.Queue
	module                   *device.Module
	pool, sample, pairs, bad device.Memory
	sources, targets         []int
	seed                     uint64
}

// newPages returns pages of random bytes.
func newPages(ctx context.Context, dev *device.Device, w workload) (*pages, error) {
	p := &pages{data: randomData, ctx: ctx, seed: rand.Uint64()}
	var errs [5]error
	p.queue, errs[0] = dev.NewQueue(device.QueueOptions{})
	p.module, errs[1] = dev.LoadModule(device.Source{PTX: pagesPTX, Host: map[string]device.HostKernel{"fill": fillOnHost, "check": checkOnHost}})
	p.pool, errs[2] = dev.Alloc(device.Local, 2*w.bytes())
	p.sample, errs[3] = dev.Alloc(device.Local, sampleWords*wordBytes)
	p.bad, errs[4] = dev.Alloc(device.Local, 4)
	err := errors.Join(errs[:]...)
	if err == nil {
		err = errors.Join(p.queue.Fill(p.bad, []byte{0}), p.reshape(w), p.reset())
	}
	if err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

// reshape lays the pool out for a workload that is no larger than the first. Its pages then need a reset.
func (p *pages) reshape(w workload) (err error) {
	order := rand.New(rand.NewPCG(1, 1)).Perm(2 * w.blocks)
	p.workload, p.sources, p.targets = w, order[:w.blocks], order[w.blocks:]
	var pairs []byte
	for i := range w.blocks {
		pairs = binary.LittleEndian.AppendUint32(pairs, uint32(p.sources[i]))
		pairs = binary.LittleEndian.AppendUint32(pairs, uint32(p.targets[i]))
	}
	_ = p.pairs.Free() // At first there is none.
	if p.pairs, err = p.queue.Device().Alloc(device.Local, int64(len(pairs))); err != nil {
		return err
	}
	return errors.Join(p.queue.Write(p.ctx, p.pairs, pairs), p.queue.Write(p.ctx, p.sample, kvSample(w)))
}

func (p *pages) close() {
	// What was never made is refused, and a device's failure has been reported by its use.
	_ = errors.Join(p.queue.Close(), p.module.Close(), p.pool.Free(), p.sample.Free(), p.pairs.Free(), p.bad.Free())
}

// tensor returns the memory of one tensor.
func (p *pages) tensor(i int) device.Memory {
	size := 2 * int64(p.blocks) * p.pageBytes
	return slice(p.pool, int64(i)*size, size)
}

// slice is Memory.Slice for a range that is known to fit. One that does not is no memory, which every use refuses.
func slice(m device.Memory, offset, size int64) device.Memory {
	m, _ = m.Slice(offset, size)
	return m
}

// reset fills every page with bytes of its own, so that a target holds none of its source's.
func (p *pages) reset() error {
	return errors.Join(p.launch("fill", p.tensors*2*p.blocks), p.sync())
}

func (p *pages) sync() error { return p.queue.Sync(p.ctx) }

// check fails unless the first count targets hold the bytes of their sources, and did in every queued check.
func (p *pages) check(count int) error {
	bad := make([]byte, p.bad.Size())
	err := errors.Join(p.queueCheck(p.tensors, count), p.queue.Read(p.ctx, bad, p.bad))
	if err == nil && bad[0] != 0 {
		err = fmt.Errorf("%s: wrong bytes were loaded", p.title(p.data))
	}
	return err
}

// queueCheck looks at the first tensors only, and does not wait.
func (p *pages) queueCheck(tensors, count int) error {
	return p.launch("check", tensors*count, p.pairs, uint32(count), uint64(2*p.blocks), p.bad)
}

func (p *pages) launch(name string, blocks int, args ...any) error {
	kernel, err := p.module.Kernel(name)
	if err != nil {
		return err
	}
	args = append([]any{p.pool, uint64(p.pageBytes / wordBytes), p.seed, p.sample, p.data.mask}, args...)
	return p.queue.Launch(kernel, device.Grid{Blocks: blocks, Threads: kernelThreads}, args...)
}

func pattern(index uint64) uint64 {
	x := (index + 1) * 0x9E3779B97F4A7C15
	x = (x ^ x>>31) * 0xBF58476D1CE4E5B9
	return x ^ x>>29
}

// content returns word w of the page whose first word has the number first.
// A page is the sample from a random row on, with the mask's bits made random.
func content(sample *[sampleWords]uint64, mask, first, w uint64) uint64 {
	return sample[(pattern(^first)*rowWords+w)%sampleWords] ^ pattern(first+w)&mask
}

func view[T any](arg any) []T {
	b := arg.(device.Memory).Bytes()
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), uintptr(len(b))/unsafe.Sizeof(*new(T)))
}

func fillOnHost(block int, _ device.Grid, args []any) error {
	pool, pageWords, seed := view[uint64](args[0]), args[1].(uint64), args[2].(uint64)
	sample, mask := (*[sampleWords]uint64)(view[uint64](args[3])), args[4].(uint64)
	first := uint64(block) * pageWords
	for w := range pageWords {
		pool[first+w] = content(sample, mask, seed+first, w)
	}
	return nil
}

func checkOnHost(block int, _ device.Grid, args []any) error {
	pool, pageWords, seed := view[uint64](args[0]), args[1].(uint64), args[2].(uint64)
	sample, mask := (*[sampleWords]uint64)(view[uint64](args[3])), args[4].(uint64)
	pairCount := int(args[6].(uint32))
	pair, tensor := view[uint32](args[5])[2*(block%pairCount):], uint64(block/pairCount)*args[7].(uint64)
	source, target := (tensor+uint64(pair[0]))*pageWords, (tensor+uint64(pair[1]))*pageWords
	for w := range pageWords {
		if pool[target+w] != content(sample, mask, seed+source, w) {
			atomic.StoreUint32(&view[uint32](args[8])[0], 1)
			break
		}
	}
	return nil
}
