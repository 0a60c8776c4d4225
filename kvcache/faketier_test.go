package kvcache_test

import (
	"bytes"
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/kvcache"
)

// A fakeTier keeps parts in a map. Its hook sees the calls "find", "read" and "write".
type fakeTier struct {
	faults
	parts, forms sync.Map
	finds        atomic.Int64
	// env is from the latest opening.
	env tier.Env
}

func (f *fakeTier) as(kind kvcache.Tier) kvcache.Backend {
	return tier.NewBackend(tier.Plugin{
		Kind: kind, ReadOnly: kind == kvcache.Peer,
		Open: func(_ context.Context, env tier.Env) (tier.Tier, error) {
			f.env = env
			return f, nil
		},
	})
}

// filled returns a tier that has the chunks of keys, for every rank of an identity.
func (s *site) filled(identity kvcache.Identity, keys []kvcache.Key) *fakeTier {
	f := new(fakeTier)
	s.open(kvcache.Options{Backends: []kvcache.Backend{f.as(kvcache.S3)}})
	for rank := range max(identity.Ranks, 1) {
		s.attach(identity, rank, len(keys)).store(keys)
	}
	s.flush()
	return f
}

func (f *fakeTier) drop(keys ...kvcache.Key) {
	for part := range f.parts.Range {
		if slices.Contains(keys, part.(proto.Part).Key) {
			f.parts.Delete(part)
		}
	}
}

func (f *fakeTier) count() (parts int) {
	for range f.parts.Range {
		parts++
	}
	return parts
}

func (f *fakeTier) has(shelves []proto.Shelf, key proto.Key) bool {
	for _, shelf := range shelves {
		for rank := range shelf.Ranks {
			if _, ok := f.parts.Load(proto.Part{Shelf: shelf, Key: key, Rank: rank}); !ok {
				return false
			}
		}
	}
	return true
}

func (f *fakeTier) Find(_ context.Context, q tier.Query) (found []bool, err error) {
	f.finds.Add(1)
	if err := f.before(call{op: "find"}); err != nil {
		return nil, err
	}
	for _, key := range q.Keys {
		has := f.has(q.Shelves, key)
		if !has && !q.Each {
			break
		}
		found = append(found, has)
	}
	return found, nil
}

// Read soils the memory before it fails, and the padding when it does not.
func (f *fakeTier) Read(_ context.Context, part proto.Part, _ int64, into tier.Memory) (proto.Form, error) {
	err := f.before(call{op: "read"})
	for _, b := range into.Buffers {
		copy(b, bytes.Repeat([]byte{0x77}, len(b)))
	}
	stored, ok := f.parts.Load(part)
	if err != nil {
		return proto.Form{}, err
	} else if !ok {
		return proto.Form{}, proto.ErrNotFound
	}
	form, _ := f.forms.Load(part)
	data := stored.([]byte)[:form.(proto.Form).Bytes]
	for _, b := range into.Buffers {
		data = data[copy(b, data):]
	}
	return form.(proto.Form), nil
}

func (f *fakeTier) Write(_ context.Context, header format.Header, from tier.Memory) error {
	if err := f.before(call{op: "write"}); err != nil {
		return err
	}
	f.forms.Store(header.Part, header.Form)
	f.parts.Store(header.Part, bytes.Join(from.Buffers, nil))
	return nil
}

func (*fakeTier) Close() error { return nil }

func failing(op string, err error) func(call) error {
	return func(c call) error {
		if c.op == op {
			return err
		}
		return nil
	}
}

func calls(op string) func(call) bool { return func(c call) bool { return c.op == op } }
