package policy

import "unsafe"

const (
	pageShift = 10
	pageLen   = 1 << pageShift
)

// A paged is an array that grows a page at a time, so growth never copies the
// elements and pointers to them stay valid.
type paged[T any] struct {
	pages []*[pageLen]T
	len   int32
}

func (p *paged[T]) at(i int32) *T { return &p.pages[i>>pageShift][i&(pageLen-1)] }

func (p *paged[T]) push(v T) int32 {
	i := p.len
	if int(i>>pageShift) == len(p.pages) {
		p.pages = append(p.pages, new([pageLen]T))
	}
	p.len++
	*p.at(i) = v
	return i
}

func (p *paged[T]) pop() T {
	if spare := len(p.pages) - 1; spare > int(p.len>>pageShift)+1 {
		p.pages[spare] = nil
		p.pages = p.pages[:spare]
	}
	p.len--
	return *p.at(p.len)
}

// A slab hands out handles to values of T. None names a value too, which is never handed out.
type slab[T any] struct {
	values paged[T]
	free   paged[Handle]
}

func newSlab[T any]() (s slab[T]) {
	s.values.push(*new(T))
	return s
}

func (s *slab[T]) at(h Handle) *T { return s.values.at(int32(h)) }

// issued reports whether h was ever handed out.
func (s *slab[T]) issued(h Handle) bool { return h > None && int32(h) < s.values.len }

// prefetch reads a byte of each value, in a loop so tight that the misses
// overlap. In a large tier that is several times faster than meeting them one by one.
//
//go:noinline
func (s *slab[T]) prefetch(run []Handle) (sum byte) {
	for _, h := range run {
		if s.issued(h) {
			sum += *(*byte)(unsafe.Pointer(s.at(h)))
		}
	}
	return sum
}

func (s *slab[T]) alloc(v T) Handle {
	if s.free.len == 0 {
		return Handle(s.values.push(v))
	}
	h := s.free.pop()
	*s.at(h) = v
	return h
}

func (s *slab[T]) release(h Handle) {
	*s.at(h) = *new(T)
	s.free.push(h)
}
