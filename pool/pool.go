package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/telpher-io/telpher/device"
)

// Options configure a pool. In the zero value nothing is limited.
type Options struct {
	// InitialBytes are reserved by New, as one segment.
	InitialBytes int64
	// LimitBytes is the most that the pool ever holds of its upstream's memory.
	LimitBytes int64
	// BypassBytes is the size above which a block gets an upstream allocation
	// of its own, which goes back when the block is freed.
	BypassBytes int64
	// MaxIdleBytes is how much unused memory the pool keeps. Beyond it, segments
	// without a live block go back in the background.
	// One live block keeps its whole segment.
	MaxIdleBytes int64
	// TraceLeaks records who allocates each block, for the report of Close. It
	// costs about a microsecond a block.
	TraceLeaks bool
}

// Stats count blocks at their size rounded up to 256 bytes.
type Stats struct {
	Blocks                           int64 // allocated and not freed
	UsedBytes, PeakUsedBytes         int64 // in those blocks
	ReservedBytes, PeakReservedBytes int64 // held of the upstream
	Hits, Misses                     int64 // blocks served from reserved memory, and from new
	UpstreamAllocs, UpstreamFrees    int64 // calls, failed ones included
}

// A Pool hands out blocks of its upstream's memory.
type Pool struct {
	upstream Upstream
	opts     Options // with "no limit" spelled as the largest number

	// mu is never held across a call to a queue or to the upstream.
	mu      sync.Mutex
	changed chan struct{} // nil unless someone is in await
	closed  bool
	stats   Stats
	nodes   nodeStore
	sites   map[int32]site // by node, when leaks are traced

	atRest     *stash // what no queue is using
	stashes    map[*device.Queue]*stash
	recent     *stash // spares the map
	pruneAt    int    // the number of stashes at which unused ones are dropped
	handedOver int64  // bytes freed to further queues since all stashes were last fenced

	segments     map[*segment]struct{} // without those that are leaving
	empty        []*segment            // those with no live block
	missing      int                   // callers in the slow path of Alloc
	growingBytes int64                 // being asked of the upstream
	leavingBytes int64                 // reserved, but on the way back
	ready        []*segment            // leaving, and at rest
	readyBytes   int64
	releasing    bool  // a goroutine is emptying ready
	failure      error // the first failed release that nobody was told of

	life       context.Context // of the background goroutines
	stop       context.CancelFunc
	background sync.WaitGroup
	closing    sync.Once
}

var (
	errNotMade = invalid("a pool that New did not make")
	errClosed  = fmt.Errorf("pool: %w", device.ErrClosed)
)

// New makes a pool over upstream, such as [FromDevice] gives.
func New(upstream Upstream, opts Options) (*Pool, error) {
	if upstream == nil {
		return nil, invalid("a pool needs an upstream")
	}
	if min(opts.InitialBytes, opts.LimitBytes, opts.BypassBytes, opts.MaxIdleBytes) < 0 {
		return nil, invalid("a negative size in %+v", opts)
	}
	for _, bound := range []*int64{&opts.LimitBytes, &opts.BypassBytes, &opts.MaxIdleBytes} {
		*bound = cmp.Or(*bound, math.MaxInt64)
	}
	if most := min(opts.LimitBytes, maxBlockBytes); opts.InitialBytes > most {
		return nil, invalid("an initial size of %d bytes, above the limit of %d", opts.InitialBytes, most)
	}
	p := &Pool{
		upstream: upstream, opts: opts, atRest: &stash{}, pruneAt: minPruneAt,
		stashes: map[*device.Queue]*stash{}, segments: map[*segment]struct{}{}, sites: map[int32]site{},
	}
	p.recent = p.atRest
	p.life, p.stop = context.WithCancel(context.Background())
	p.mu.Lock()
	defer p.mu.Unlock()
	if size := min(roundUp(opts.InitialBytes, alignment), p.room()); size > 0 {
		if _, err := p.reserve(p.life, size, shared); err != nil {
			p.stop()
			return nil, fmt.Errorf("reserve the pool's initial size: %w", err)
		}
	}
	return p, nil
}

func (p *Pool) made() bool { return p != nil && p.upstream != nil }

// Stats returns the pool's counters, all of one moment.
func (p *Pool) Stats() Stats {
	if !p.made() {
		return Stats{}
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.stats
}

// Close waits for the work on freed blocks, and gives their memory back. Blocks
// that were never freed are reported with [ErrLeak], and their segments stay
// allocated, since they may be in use.
func (p *Pool) Close() (err error) {
	if !p.made() {
		return nil
	}
	p.closing.Do(func() {
		defer p.background.Wait()
		defer p.stop()
		p.mu.Lock()
		defer p.mu.Unlock()
		p.closed = true
		p.signal()
		_ = p.awaitUntil(p.life, func() bool { return p.missing == 0 }) // life ends only below
		p.shrinkTo(0)
		_ = p.awaitUntil(p.life, func() bool { return p.leavingBytes == 0 })
		err = errors.Join(p.leaks(), p.failure)
	})
	return err
}

// unlocked runs call, which may take any time, without the lock.
func (p *Pool) unlocked(call func()) {
	p.mu.Unlock()
	defer p.mu.Lock()
	call()
}

// await gives up the lock until the next signal.
func (p *Pool) await(ctx context.Context) (err error) {
	if p.changed == nil {
		p.changed = make(chan struct{})
	}
	changed := p.changed
	p.unlocked(func() {
		select {
		case <-changed:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
	})
	return err
}

func (p *Pool) awaitUntil(ctx context.Context, done func() bool) error {
	for !done() {
		if err := p.await(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (p *Pool) signal() {
	if p.changed != nil {
		close(p.changed)
		p.changed = nil
	}
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", device.ErrInvalid, fmt.Sprintf(format, args...))
}
