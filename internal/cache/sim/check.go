package sim

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/zeebo/xxh3"

	"github.com/telpher-io/telpher/internal/cache/arena"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	maxPartBytes = 4 << 20
	noiseOffsets = 1 << 20
)

var noise = sync.OnceValue(func() []byte {
	b := make([]byte, noiseOffsets+maxPartBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // It never fails.
	return b
})

// content returns what a part holds, whoever stores it in that form. Other bytes follow, within its capacity.
func content(p proto.Part, form proto.Form) []byte {
	seed := uint64(form.Bytes)<<32 | uint64(form.Codec)<<24 | uint64(p.Shelf.Namespace[15])<<20 | uint64(p.Shelf.Namespace[0])<<16 | uint64(p.Shelf.Ranks)<<8 | uint64(p.Rank)
	seed += xxh3.Hash(p.Shelf.Tenant[:])
	return noise()[xxh3.HashSeed(p.Key[:], seed)%noiseOffsets:][:form.Bytes]
}

// checkGrant wants a store to get room for its plain bytes, and a load no more than its form needs, with zeros for padding.
func (r *running) checkGrant(it *item) {
	memory, size, room := tier.Memory{Buffers: r.run.arena.Slices(it.extents)}, it.Bytes, int64(0)
	for _, e := range it.extents {
		room += e.Size
	}
	if !r.store {
		size = it.form.Bytes
	}
	if room != proto.RoundUp(size) || !r.store && !it.form.Holds(it.Bytes) {
		r.run.host.failf("a part of %d bytes is granted %d, in the form %+v", it.Bytes, room, it.form)
	} else if padding := bytes.Join(memory.Window(size, room-size), nil); !r.store && bytes.Count(padding, []byte{0}) != len(padding) {
		r.run.host.failf("a part's padding is not zero")
	} else if !r.store && it.form.Tokens != it.Tokens && (it.form.Tokens != 0 || it.form.Codec != 0) && r.into == nil {
		// Only a plain part can have been in a file of format 1, which has no tokens.
		r.run.host.failf("a part of %d tokens has come back with %d", it.Tokens, it.form.Tokens)
	}
}

// touch checks the first invariant from outside: nobody is granted what a client may still write, or may write what one still reads.
func (r *run) touch(extents []arena.Extent, write bool) {
	for _, e := range extents {
		for page := e.Offset / proto.PageBytes; page < (e.Offset+e.Size)/proto.PageBytes; page++ {
			if users := r.touching[page]; users < 0 || users > 0 && write {
				r.host.failf("page %d of the arena is granted while a client can still touch it", page)
			}
			if r.touching[page]++; write {
				r.touching[page] = -1
			}
		}
	}
}

func (r *run) untouch(extents []arena.Extent) {
	for _, e := range extents {
		for page := e.Offset / proto.PageBytes; page < (e.Offset+e.Size)/proto.PageBytes; page++ {
			r.touching[page] = max(r.touching[page]-1, 0)
		}
	}
}

// check runs after every step.
func (w *world) check() {
	if used := w.shared.Usage().Bytes; w.sharedLimit > 0 && used > w.sharedLimit {
		w.failf("the shared directory takes %d bytes, over its limit of %d", used, w.sharedLimit)
	}
	for _, h := range w.hosts {
		h.checkBelow()
		if r := h.run; r != nil {
			if err := r.auditor.Check(false); err != nil {
				w.failf("%s: %v", h.name, err)
			}
			r.checkCap()
			r.witness.check()
		}
	}
}

// checkCap starts once the owner has had its chance to restore the cap, which an earlier run may have left broken.
func (r *run) checkCap() {
	h := r.host
	if len(r.log.indexed) < max(len(h.config.Dirs), 1) {
		return
	}
	used, capacity := h.diskBytes(), r.owner.Caps().DiskBytes
	if used > capacity && r.capKept {
		h.failf("%s: the directories take %d bytes, over the cap of %d", h.name, used, capacity)
	}
	if !r.capKept {
		// Writes that were admitted before all sizes were known have to be in the books too.
		stats := r.owner.Stats()
		r.capKept = stats.DirsDown+stats.DirsIndexing == 0 && max(used, stats.DiskBytes) <= capacity
	}
}

// checkBelow wants nothing written in the place of a disk that is away. Where stale folders lie there, an
// unmount between a check and the call after it can still leave an empty file, or one of the small ones.
func (h *host) checkBelow() {
	now := h.root.Usage()
	if now.Changes == h.below.Changes {
		return
	}
	files := h.root.Files()
	if !h.stale || now.Bytes > h.below.Bytes+proto.PageBytes || slices.ContainsFunc(files, func(path string) bool { return strings.HasSuffix(path, ".kv") }) {
		h.failf("%s has written below a mount: %q", h.name, files)
	}
	h.below.Changes = now.Changes
	for _, path := range files {
		if !strings.HasSuffix(path, ".tmp") {
			h.below.Bytes = now.Bytes
		}
	}
}

// checkIdle is for an owner without clients, whose books have to agree with its disks.
func (r *run) checkIdle() error {
	h, stats := r.host, r.owner.Stats()
	switch {
	case stats.Holds+stats.Clients+stats.QueuedLoads+stats.QueuedStores+stats.DirsDown > 0:
		return fmt.Errorf("it has %+v", stats)
	case h.diskBytes() > stats.DiskBytes:
		return fmt.Errorf("its directories take %d bytes, and it counts %d", h.diskBytes(), stats.DiskBytes)
	}
	for _, m := range h.mounts {
		if m.own && slices.ContainsFunc(m.disk.Files(), func(path string) bool { return strings.HasSuffix(path, ".tmp") }) {
			return fmt.Errorf("%s has a temporary file", m.path)
		}
	}
	return cmp.Or(r.auditor.Check(true), r.checkRecords())
}

func (w *world) checkLeaks() {
	if w.tasks > 0 {
		w.failf("%d tasks never end", w.tasks)
	}
	for _, h := range w.hosts {
		for _, m := range h.mounts {
			if open := m.disk.Usage().Open; open > 0 {
				w.failf("%s has left %d files or locks open on %s", h.name, open, m.path)
			}
		}
	}
}

// A witness is a modest client within the owner's process. It checks the third and the fourth invariant from outside.
type witness struct {
	run     *run
	session *owner.Client
	numbers uint64
	// held is the chunk that it holds, if heldUntil lies ahead. lost is set when that has been evicted.
	held      proto.Part
	heldUntil time.Time
	lost      bool
	// unloaded, if the hold ends with loads, has a bit for each rank that no other client has loaded since.
	unloaded uint64
}

func newWitness(r *run) *witness {
	v := &witness{run: r, session: r.owner.Connect()}
	_ = v.session.Subscribe(context.Background(), func(e proto.Event) { // The owner has just been opened.
		r.note(uint64(e.Kind)<<8 | uint64(e.Key[0]))
		if e.Kind == proto.Evicted && e.Shelf == v.held.Shelf && e.Key == v.held.Key && r.Now().Before(v.heldUntil) {
			v.lost, v.heldUntil = true, time.Time{}
		}
	})
	return v
}

func (v *witness) leave() {
	v.heldUntil = time.Time{}
	v.session.Close()
}

// check excuses the loss of a held chunk only by an erasure, or in the same step by a report of damage or what the owner has logged.
func (v *witness) check() {
	if v.lost && !v.run.auditor.Erasing() && v.run.log.lossAt != v.run.steps {
		v.run.host.failf("a held chunk has been evicted")
	}
	v.lost = false
}

// noteLoad goes before the owner hears that another client has loaded a part.
func (v *witness) noteLoad(part proto.Part) {
	if v.unloaded != 0 && part.Shelf == v.held.Shelf && part.Key == v.held.Key {
		if v.unloaded &^= 1 << part.Rank; v.unloaded == 0 {
			v.heldUntil = time.Time{}
		}
	}
}

// look holds a prompt's last chunk, in whichever of two splits has it. If that is in the arena, a part of it has to be granted at once.
// It is a step of the owner's.
func (v *witness) look(p prompt, holdFor time.Duration) {
	r, splits := v.run, []prompt{p, p.inSplit((p.split + 1) % 3)}
	v.heldUntil = time.Time{}
	v.session.Release(v.numbers)
	v.numbers++
	q := among(splits...)
	q.Keys, q.Peek, q.Local, q.Hold, q.HoldFor, q.UntilLoaded = q.Keys[p.chunks-1:], true, true, v.numbers, holdFor, r.oneIn(2)
	answer, _, err := v.session.Answer(context.Background(), q, false)
	if err != nil || len(answer.Tiers) == 0 {
		return
	}
	p = splits[answer.Choices[0]]
	request := pick(r.kernel, p.parts()[(p.chunks-1)*int(p.ranks):]...)
	part := request.Part
	if v.unloaded = 0; q.UntilLoaded {
		v.unloaded = part.Shelf.AllRanks()
	}
	// No share of the arena for holds is smaller than this.
	if p.tenant != fleeting && proto.RoundUp(request.Bytes)*int64(part.Shelf.Ranks) <= r.arena.Bytes/2/int64(len(r.host.clients)+1) {
		v.held, v.heldUntil = part, r.Now().Add(holdFor)
	}
	if answer.Tiers[0] != proto.RAM {
		return
	}
	var got []byte
	var form proto.Form
	request.Lease = v.numbers
	_ = v.session.Begin(proto.Batch{Requests: []proto.Request{request}}, func(g proto.Grant) { got, form = bytes.Join(r.arena.Slices(g.Extents), nil), g.Form })
	if !form.Holds(request.Bytes) || !bytes.HasPrefix(got, content(part, form)) {
		r.host.failf("a hit in the arena was not granted at once, or has wrong bytes")
	}
	_ = v.session.End(context.Background(), []proto.Ending{{Lease: request.Lease, Moved: true}}) // The lookup has shown that it is usable.
}

// forget is Owner.Forget, for a task of the owner's. A place that it has not reached is an error.
func (v *witness) forget(what proto.Erasure) error {
	erased, err := v.run.owner.Forget(context.Background(), what)
	if err == nil && len(erased.Unreached) > 0 {
		return fmt.Errorf("%w: %q", proto.ErrUnavailable, erased.Unreached)
	}
	return err
}
