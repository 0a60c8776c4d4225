package sim

import (
	"encoding/binary"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// longestPart is that of a storm whose scale is 1.
const longestPart = 44 << 10

// A prompt is a chain of chunks.
type prompt struct {
	namespace, split byte
	tenant           proto.Tenant
	ranks            uint8
	name, chunks     int
	partBytes        int64
	tokens           uint32
}

func (p prompt) shelf() proto.Shelf {
	return proto.Shelf{Namespace: proto.Namespace{0: p.namespace, 15: p.split}, Ranks: p.ranks, Tenant: p.tenant}
}

// inSplit returns the same chunks of the same identity, as an engine of another shape stores them.
func (p prompt) inSplit(split byte) prompt {
	p.split, p.ranks = split, 1+(p.namespace/2+split)%2
	return p
}

func (p prompt) key(i int) (key proto.Key) {
	if i >= 0 {
		binary.LittleEndian.PutUint64(key[:], uint64(i+1)|uint64(p.name)<<32)
	}
	return key
}

func (p prompt) query() proto.Query {
	q := proto.Query{Shelves: []proto.Shelf{p.shelf()}}
	for i := range p.chunks {
		q.Keys = append(q.Keys, p.key(i))
	}
	return q
}

// parts returns all ranks of all chunks, in order.
func (p prompt) parts() (parts []proto.Request) {
	for i := range p.chunks {
		for rank := range p.ranks {
			parts = append(parts, proto.Request{Part: proto.Part{Shelf: p.shelf(), Key: p.key(i), Rank: rank}, Parent: p.key(i - 1), Bytes: p.partBytes, Tokens: p.tokens})
		}
	}
	return parts
}

// anyPrompt returns one of some times more than any tier holds, the popular ones more often.
func (s *storm) anyPrompt() prompt {
	name := min(s.random.IntN(48), s.random.IntN(48))
	p := prompt{namespace: byte(name % 3), name: name, chunks: 1 + s.random.IntN(6), partBytes: 1 + s.scale*int64(name*7919%longestPart), tokens: uint32(name)}
	p.tenant = proto.Tenant{byte(name % 7 % 5)}
	return p.inSplit(pick[byte](s.kernel, 0, 0, 0, 0, 1, 2))
}

// undecodable is a codec that no client can decode.
const undecodable = 99

// anyForm is plain, or has any length, which is often at the edge of a page.
func (s *storm) anyForm(plainBytes int64) proto.Form {
	if s.oneIn(4) {
		return pick(s.kernel, proto.Form{}, proto.Form{Bytes: plainBytes})
	}
	size := 1 + s.random.Int64N(plainBytes)
	size = pick(s.kernel, size, size, plainBytes-size/3, proto.RoundUp(size), proto.RoundUp(size)+1, plainBytes)
	return proto.Form{Codec: uint8(1 + s.random.IntN(4)), Bytes: min(size, plainBytes)}
}

// badForm is impossible, or else of no use to any load.
func (s *storm) badForm(plainBytes int64) proto.Form {
	return pick(s.kernel, proto.Form{Codec: 1}, proto.Form{Codec: 1, Bytes: -1}, proto.Form{Codec: 1, Bytes: plainBytes + 1}, proto.Form{Bytes: plainBytes + 1},
		proto.Form{Bytes: plainBytes / 2}, proto.Form{Codec: undecodable, Bytes: plainBytes}, proto.Form{Codec: undecodable, Bytes: 1})
}

// work serves requests as an engine does, or does what no engine should, until the calm.
func (s *storm) work(c *client) {
	for c.sleep(s.upTo(s.stall / 10)); !s.calm; c.sleep(s.upTo(s.stall / 10)) {
		p := s.anyPrompt()
		q, j := p.query(), job{parts: p.parts(), wait: s.oneIn(2), patience: 3 * s.stall, form: s.anyForm}
		if p.tenant == fleeting {
			j.ttl = time.Second + s.upTo(s.stall)
		}
		switch s.random.IntN(19) {
		case 0:
			_ = c.flush() // The faults may fail it.
		case 1:
			// A hold that is never released.
			q.Each, q.HoldFor, q.UntilLoaded = true, 1+s.upTo(4*s.stall), s.oneIn(2)
			_, _ = c.lookup(q)
		case 2:
			// A job that asks for everything at once, without a lookup, and may not wait for it.
			j.store, j.windowBytes, j.patience = s.oneIn(2), largeDiskBytes, pick(s.kernel, j.patience, time.Millisecond)
			c.do(j)
		case 3:
			j.store, j.spoil = true, true
			c.do(j)
		case 4:
			// A client that is broken in other ways.
			j.store, j.form, j.slander = s.oneIn(2), s.badForm, true
			c.do(j)
		case 5, 6:
			s.steer(c, p)
		case 7:
			s.seekErased(c)
		default:
			splits := []prompt{p}
			if s.oneIn(2) {
				splits = c.open(p)
			}
			q = among(splits...)
			q.HoldFor, q.UntilLoaded, q.Peek, q.Local = 4*s.stall, s.oneIn(4), s.oneIn(8), s.oneIn(8)
			if s.oneIn(3) {
				q.Priority, q.PriorityFor = pick(s.kernel, proto.Low, proto.Normal, proto.High, proto.Waiting), 1+s.upTo(4*s.stall)
			}
			answer, release, _ := c.ask(q) // What fails is a miss.
			c.do(job{parts: partsFound(answer, splits), patience: j.patience})
			release()
			j.store, j.parts = true, j.parts[len(answer.Tiers)*int(p.ranks):]
			c.do(j)
		}
	}
}

// observe has the host's witness look at one chunk after another, and erases some now and then.
func (s *storm) observe(h *host) {
	for ; !s.calm; s.sleep(s.upTo(s.stall / 5)) {
		r := h.run
		if r == nil {
			continue
		}
		r.soon(0, func() { r.witness.look(s.anyPrompt(), s.stall) })
		if s.oneIn(40) {
			// The faults may fail it.
			p := s.anyPrompt()
			what := pick(s.kernel, p.identity(), proto.Erasure{Selection: proto.Selection{Tenant: &p.tenant}}, proto.Erasure{Everything: true}, proto.Erasure{Expired: true})
			what.Reach = pick(s.kernel, proto.Everywhere, proto.OwnTiers, proto.OneDirectory)
			r.Go(func() { _ = r.witness.forget(what) })
		}
	}
}
