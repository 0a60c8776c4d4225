// Package tiertest is the one suite that every tier passes.
package tiertest

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	arenaBytes = 64 << 20
	// patience is how long anything may take on a busy machine, a tier's own pause after a failure included.
	patience = 30 * time.Second
	// paint fills all memory that no call may write to.
	paint = 0xA5
)

// A Rig is an empty tier, and the ways to act on what lies behind it. All but Keys and Plant are required.
type Rig struct {
	// Backend is opened and closed by the suite.
	Backend tier.Backend
	// Keys are lent to it.
	Keys *seal.Keys
	// Plant puts a part behind a read-only tier. Others get theirs through Write.
	// A test plants 32 MiB at most. Plant may be called from several goroutines.
	Plant func(header format.Header, data []byte)
	// Damage changes a byte of a part's data, as a Read will see it.
	Damage func(proto.Part)
	// Drop removes a part.
	Drop func(proto.Part)
	// Outage makes calls fail until it is restored. What was planted has to outlast it.
	Outage func() (restore func())
	// Stall holds back the bytes that reads are about to get, and lets them go on resume.
	Stall func() (resume func())
	// Uninterruptible excuses a stalled Read from returning when it is cancelled, as a system call cannot.
	Uninterruptible bool
}

// Run runs the suite. It calls start once for each test, and uses random namespaces.
func Run(t *testing.T, start func(*testing.T) Rig) {
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) { c.run(open(t, start(t))) })
	}
}

// A trial is one test's tier, and an arena that nothing else uses.
type trial struct {
	*testing.T
	Rig
	tier      tier.Tier
	readOnly  bool
	arena     *arena.Arena
	namespace proto.Namespace
	usedBytes atomic.Int64
}

func open(t *testing.T, rig Rig) *trial {
	plugin := tier.PluginOf(rig.Backend)
	host, err := owner.Open(t.Context(), owner.Config{RAMBytes: arenaBytes})
	if err != nil {
		t.Fatal(err)
	}
	r := &trial{T: t, Rig: rig, readOnly: plugin.ReadOnly, arena: host.Connect().Arena()}
	t.Cleanup(func() { r.check(host.Close(context.Background())) })
	for i := range r.namespace {
		r.namespace[i] = byte(rand.Uint32())
	}
	r.tier, err = plugin.Open(t.Context(), tier.Env{
		Arena: r.arena, Keys: rig.Keys, Scheduler: sched.Real{}, Log: slog.New(slog.DiscardHandler), Connect: func() proto.Session { return host.ConnectGuest() },
	})
	r.check(err)
	t.Cleanup(func() { r.check(errors.Join(r.tier.Close(), r.tier.Close())) })
	return r
}

func (r *trial) check(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *trial) wantError(err, want error) {
	r.Helper()
	if !errors.Is(err, want) {
		r.Fatalf("got error %v, want %v", err, want)
	}
}

func (r *trial) shelf(group, ranks uint8) proto.Shelf {
	return proto.Shelf{Namespace: r.namespace, Group: group, Ranks: ranks}
}

// part returns the one part of a key in the plainest shelf.
func (r *trial) part(key byte) proto.Part {
	return proto.Part{Shelf: r.shelf(0, 1), Key: proto.Key{key}}
}

func content(p proto.Part, size int64) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{p.Key[0], p.Rank, p.Shelf.Group, p.Shelf.Ranks, byte(size), byte(size >> 12)}).Read(data) // It never fails.
	return data
}

// A place is painted memory for one part, in up to three extents that lie backwards, with a painted page after each.
type place struct {
	tier.Memory
	fences     [][]byte
	progressed atomic.Bool
}

func (r *trial) place(dataBytes int64) *place {
	p := &place{}
	p.Progress = func() { p.progressed.Store(true) }
	pages := proto.RoundUp(dataBytes) / proto.PageBytes
	for _, share := range []int64{pages / 7, pages / 2, pages - pages/7 - pages/2} {
		if size := share * proto.PageBytes; size > 0 {
			offset := arenaBytes - r.usedBytes.Add(size+proto.PageBytes)
			p.Extents = append(p.Extents, arena.Extent{Offset: offset, Size: size})
			p.fences = append(p.fences, r.arena.Slice(arena.Extent{Offset: offset + size, Size: proto.PageBytes}))
		}
	}
	p.Buffers = r.arena.Slices(p.Extents)
	paintOver(p.Buffers)
	paintOver(p.fences)
	return p
}

func paintOver(buffers [][]byte) {
	for _, b := range buffers {
		copy(b, bytes.Repeat([]byte{paint}, len(b)))
	}
}

func painted(buffers [][]byte) bool {
	return !slices.ContainsFunc(buffers, func(b []byte) bool { return bytes.Count(b, []byte{paint}) != len(b) })
}

// header describes the part that the suite plants for a size, unless a case says otherwise: in every other key it is coded.
func header(p proto.Part, size int64) format.Header {
	form := proto.Form{Bytes: size}
	if p.Key[0]%2 == 0 {
		form = proto.Form{Codec: 1, Bytes: size - size/3}
	}
	return format.Header{Part: p, Parent: proto.Key{p.Key[0] - 1}, Label: "a model, ünïcode and all", Form: form, PlainBytes: size}
}

func (r *trial) write(ctx context.Context, h format.Header) error {
	from, data := r.place(h.Form.Bytes), content(h.Part, h.Form.Bytes)
	for _, b := range from.Buffers {
		clear(b)
		data = data[copy(b, data):]
	}
	return r.tier.Write(ctx, h, from.Memory)
}

func (r *trial) tryPlant(h format.Header) error {
	if r.readOnly {
		r.Plant(h, content(h.Part, h.Form.Bytes))
		return nil
	}
	return r.write(r.Context(), h)
}

func (r *trial) plant(p proto.Part, size int64) {
	r.Helper()
	r.check(r.tryPlant(header(p, size)))
}

func (r *trial) read(ctx context.Context, p proto.Part, size int64) error {
	return r.readInto(ctx, r.place(size), header(p, size))
}

// readInto fails the test if a Read strays, or succeeds with wrong bytes or with a form that is none of those wanted.
func (r *trial) readInto(ctx context.Context, into *place, wanted ...format.Header) error {
	p, size := wanted[0].Part, wanted[0].PlainBytes
	form, err := r.tier.Read(ctx, p, size, into.Memory)
	switch {
	case !painted(into.fences):
		r.Errorf("a read of %d bytes wrote outside its extents", size)
	case err != nil:
	case !slices.ContainsFunc(wanted, func(h format.Header) bool { return h.Form == form }):
		r.Errorf("a read of %d bytes succeeded with the form %+v", size, form)
	case !bytes.Equal(bytes.Join(into.Buffers, nil)[:form.Bytes], content(p, form.Bytes)):
		r.Errorf("a read of %d bytes succeeded with wrong ones", size)
	case !into.progressed.Load():
		r.Errorf("a read of %d bytes never called Progress", size)
	}
	return err
}

// find returns a digit for each key that the tier has answered for.
func (r *trial) find(ctx context.Context, each bool, shelves []proto.Shelf, keys ...byte) (string, error) {
	q := tier.Query{Shelves: shelves, Each: each}
	for _, key := range keys {
		q.Keys = append(q.Keys, proto.Key{key})
	}
	found, err := r.tier.Find(ctx, q)
	digits := bytes.Repeat([]byte("0"), len(found))
	for i, hit := range found {
		if hit {
			digits[i] = '1'
		}
	}
	if each {
		digits = append(digits, bytes.Repeat([]byte("0"), max(0, len(keys)-len(found)))...)
	}
	return string(digits), err
}

func (r *trial) wantFound(want string, each bool, shelves []proto.Shelf, keys ...byte) {
	r.Helper()
	if got, err := r.find(r.Context(), each, shelves, keys...); got != want || err != nil {
		r.Fatalf("keys %v, each %v: found %q and error %v, want %q", keys, each, got, err, want)
	}
}

func (r *trial) eventually(what string, happened func() bool) {
	r.Helper()
	for began := time.Now(); !happened(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > patience {
			r.Fatalf("still waiting for %s", what)
		}
	}
}
