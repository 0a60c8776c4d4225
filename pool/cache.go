package pool

const (
	maxCachedBytes = 64 << 10
	cacheDepth     = 64 // blocks of one size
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

func (n *node) span() span { return span{n, n.segment, n.offset, n.id} }

// A cache keeps a lane's last small blocks by exact size, unmerged. All were
// freed in the lane's present epoch.
type cache struct {
	stacks *[maxCachedBytes/alignment + 1][]span
	count  int
}

func (c *cache) push(s span, size int64) bool {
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
	*stack = append(*stack, s)
	c.count++
	return true
}

func (c *cache) pop(size int64) (s span, found bool) {
	if size > maxCachedBytes || c.count == 0 {
		return s, false
	}
	stack := &c.stacks[size/alignment]
	last := len(*stack) - 1
	if last < 0 {
		return s, false
	}
	s, *stack = (*stack)[last], (*stack)[:last]
	c.count--
	return s, true
}

// flush merges the lane's cached blocks into its bins.
func (p *Pool) flush(l *lane) {
	for size := int64(alignment); l.cache.count > 0; size += alignment {
		for s, found := l.cache.pop(size); found; s, found = l.cache.pop(size) {
			p.nodes.merge(s.node, l, l.epoch)
		}
	}
}

func (p *Pool) flushAll() {
	p.flush(p.atRest)
	for _, l := range p.lanes {
		p.flush(l)
	}
}
