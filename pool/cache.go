package pool

const (
	maxCachedBytes = 64 << 10
	cacheDepth     = 64 // blocks of one size

	// Blocks of at most one part in minorDivisor of the bytes in use are merged in
	// batches, which so hold back under 1% of those bytes.
	minorDivisor = 4096
	batchNodes   = 32
)

// A span is all that handing out a node needs, so that a small block can go
// through the cache without the node or its neighbours being read. Among very
// many blocks, those reads would miss the processor's cache.
type span struct {
	node    *node
	segment *segment
	offset  int64
	id      int32
}

func (s *span) set(n *node) { s.node, s.segment, s.offset, s.id = n, n.segment, n.offset, n.id }

func (n *node) span() (s span) {
	s.set(n)
	return s
}

// A cache keeps a stash's last small blocks unmerged. All were freed in the
// stash's present epoch.
type cache struct {
	stacks *[maxCachedBytes/alignment + 1][]span // by exact size
	count  int                                   // in the stacks
	batch  []*node                               // to be merged together
}

func (c *cache) push(s *span, size int64) bool {
	if size > maxCachedBytes {
		return false
	}
	if c.stacks == nil {
		c.stacks = new([maxCachedBytes/alignment + 1][]span)
	}
	stack := &c.stacks[size/alignment]
	if len(*stack) == cacheDepth {
		return false
	}
	*stack = append(*stack, *s)
	c.count++
	return true
}

// pop returns nil, or a span that is valid until the next push.
func (c *cache) pop(size int64) (s *span) {
	if size > maxCachedBytes || c.count == 0 {
		return nil
	}
	stack := &c.stacks[size/alignment]
	last := len(*stack) - 1
	if last < 0 {
		return nil
	}
	s, *stack = &(*stack)[last], (*stack)[:last]
	c.count--
	return s
}

func (p *Pool) mergeSoon(n *node, st *stash) {
	if st.cache.batch = append(st.cache.batch, n); len(st.cache.batch) == batchNodes {
		p.mergeBatch(st)
	}
}

func (p *Pool) mergeBatch(st *stash) {
	p.nodes.fetch(st.cache.batch)
	for _, n := range st.cache.batch {
		p.nodes.merge(n, st, st.epoch)
	}
	st.cache.batch = st.cache.batch[:0]
}

// flush merges the stash's cached blocks into its bins.
func (p *Pool) flush(st *stash) {
	p.mergeBatch(st)
	for size := int64(alignment); st.cache.count > 0; size += alignment {
		for s := st.cache.pop(size); s != nil; s = st.cache.pop(size) {
			p.nodes.merge(s.node, st, st.epoch)
		}
	}
}

func (p *Pool) flushAll() {
	p.flush(p.atRest)
	for _, st := range p.stashes {
		p.flush(st)
	}
}
