package transfertest

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"math"
	"math/rand/v2"
	"net"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

func badArguments(r *rig) {
	const size = 4096
	local, remote := r.pair(size)
	readOnly := r.there.create(r.setup.Memory, size, transfer.ReadOnly, remoteSeed)
	writeOnly := r.there.create(r.setup.Memory, size, transfer.WriteOnly, remoteSeed)
	private := r.there.create(r.setup.Memory, size, transfer.LocalOnly, remoteSeed)
	stranger := r.newNode(SameProcess, "stranger", 0).create(Heap, size, transfer.ReadWrite, remoteSeed)
	notify := transfer.PostOptions{Notify: []byte("sent with a refused request")}
	for name, c := range map[string]struct {
		local, remote transfer.Span
		only          direction
		want          error
	}{
		"past the remote end":     {local.all(), remote.Span(1, size), "", transfer.ErrInvalid},
		"past the local end":      {local.Span(1, size), remote.all(), "", transfer.ErrInvalid},
		"nothing beyond the end":  {local.Span(0, 0), remote.Span(size+1, 0), "", transfer.ErrInvalid},
		"an offset overflows":     {local.Span(0, 16), remote.Span(math.MaxInt64-7, 16), "", transfer.ErrInvalid},
		"a size overflows":        {local.Span(8, math.MaxInt64), remote.Span(8, math.MaxInt64), "", transfer.ErrInvalid},
		"a negative offset":       {local.Span(0, 8), remote.Span(-8, 8), "", transfer.ErrInvalid},
		"a negative size":         {local.Span(8, -8), remote.Span(8, -8), "", transfer.ErrInvalid},
		"a stride past the end":   {local.Span(0, 24), remote.Span(0, 8).Strided(3, size/2), "", transfer.ErrInvalid},
		"a stride overflows":      {local.Span(0, 40), remote.Span(0, 8).Strided(5, 1<<62), "", transfer.ErrInvalid},
		"a stride overlaps":       {local.Span(0, 16), remote.Span(0, 8).Strided(2, 4), "", transfer.ErrInvalid},
		"a count of 0":            {local.Span(0, 8), remote.Span(0, 8).Strided(0, 8), "", transfer.ErrInvalid},
		"unequal sides":           {local.Span(0, 8), remote.Span(0, 9), "", transfer.ErrInvalid},
		"the zero span":           {local.Span(0, 0), transfer.Span{}, "", transfer.ErrInvalid},
		"another's key as local":  {stranger.all(), remote.all(), "", transfer.ErrInvalid},
		"another's key as remote": {local.all(), stranger.all(), "", transfer.ErrStale},
		"read-only":               {local.all(), readOnly.all(), toRemote, transfer.ErrDenied},
		"write-only":              {local.all(), writeOnly.all(), toLocal, transfer.ErrDenied},
		"local-only":              {local.all(), private.all(), "", transfer.ErrDenied},
	} {
		r.within(name, func() {
			for _, d := range directions {
				if c.only != "" && c.only != d {
					continue
				}
				r.fails(d.post(r.ctx, r.endpoint, c.local, c.remote, notify).Wait(r.ctx), c.want)
				// The good span that comes first must not move either.
				list, err := r.endpoint.Prepare(r.ctx, spans(local.Span(64, 8), c.local), spans(remote.Span(64, 8), c.remote))
				if err == nil {
					err = d.postList(r.ctx, list, transfer.Selection{}).Wait(r.ctx)
				}
				r.fails(err, c.want)
			}
		})
	}
	for _, offset := range []int64{-8, 4, size, math.MaxInt64 - 7} {
		r.fails(r.endpoint.FetchAdd(r.ctx, remote.Key, offset, 1).Wait(r.ctx), transfer.ErrInvalid)
	}
	for _, b := range []buffer{readOnly, writeOnly, private} {
		r.fails(r.endpoint.FetchAdd(r.ctx, b.Key, 0, 1).Wait(r.ctx), transfer.ErrDenied)
	}
	local.holds(localSeed)
	for _, b := range []buffer{remote, readOnly, writeOnly, private, stranger} {
		b.holds(remoteSeed)
	}
	r.hasNoNotification()

	r.check(r.put(local.all(), writeOnly.all()))
	writeOnly.holds(localSeed)
	r.check(r.get(local.all(), readOnly.all()))
	local.holds(remoteSeed)
}

func (r *rig) hasNoNotification() {
	r.Helper()
	if got, err := r.there.do(receive{Poll: true}); err == nil || err.Error() != context.Canceled.Error() {
		r.Errorf("the target received %q, %v, want nothing", got.Data, err)
	}
}

// Where a key's binary form has its fields.
const keyID, keySize, keyAccess = 17, 25, 34

// forge edits a key, and mends its checksum.
func (r *rig) forge(b buffer, edit func(key []byte)) transfer.Key {
	data := testutil.Must(b.MarshalBinary())(r.T)
	body := data[:len(data)-crc32.Size]
	edit(body)
	var forged transfer.Key
	r.check(forged.UnmarshalBinary(binary.LittleEndian.AppendUint32(body, uint32(checksum(body)))))
	return forged
}

func forgedKeys(r *rig) {
	const size = 4096
	local := r.here.create(r.setup.Memory, 2*size, transfer.LocalOnly, localSeed)
	refused := func(err error) {
		r.Helper()
		r.fails(err, transfer.ErrStale, transfer.ErrDenied, transfer.ErrInvalid)
	}
	for _, access := range []transfer.Access{transfer.LocalOnly, transfer.ReadOnly, transfer.WriteOnly, transfer.ReadWrite} {
		remote := r.there.create(r.setup.Memory, size, access, remoteSeed)
		if access != transfer.LocalOnly {
			// What the true key has set up must not serve the forged ones.
			testutil.Must(r.endpoint.Route(r.ctx, local.Key, remote.Key))(r.T)
		}
		larger := r.forge(remote, func(key []byte) { binary.LittleEndian.PutUint64(key[keySize:], 2*size) })
		freer := r.forge(remote, func(key []byte) { key[keyAccess] = byte(transfer.ReadWrite) })
		guessed := r.forge(remote, func(key []byte) { key[keyID]++ })
		for _, key := range []transfer.Key{larger, guessed} {
			refused(r.put(local.Span(0, key.Size()), key.Span(0, key.Size())))
			refused(r.get(local.Span(0, key.Size()), key.Span(0, key.Size())))
			refused(r.endpoint.FetchAdd(r.ctx, key, key.Size()-8, 1).Wait(r.ctx))
		}
		if access&transfer.WriteOnly == 0 {
			refused(r.put(local.Span(0, size), freer.Span(0, size)))
		}
		if access&transfer.ReadOnly == 0 {
			refused(r.get(local.Span(0, size), freer.Span(0, size)))
		}
		if access != transfer.ReadWrite {
			refused(r.endpoint.FetchAdd(r.ctx, freer, 0, 1).Wait(r.ctx))
		}
		remote.holds(remoteSeed)
		local.holds(localSeed)
	}
	r.works()
}

func registeredAgain(r *rig) {
	local, old := r.pair(4096)
	r.check(r.put(local.all(), old.all()))
	r.there.must(deregister{Block: old.id, Mark: true})
	renewed := old
	if r.setup.Memory.Source == Alloc {
		renewed = r.there.create(r.setup.Memory, old.Size(), transfer.ReadWrite, markerSeed)
	} else {
		renewed.Key = testutil.Must(transfer.ParseKey(r.there.must(registerAgain{old.id}).Text))(r.T)
	}
	for _, e := range []*transfer.Endpoint{r.endpoint, r.connect(r.there.address, r.setup.Path)} {
		for _, d := range directions {
			r.fails(d.post(r.ctx, e, local.all(), old.all(), quietly).Wait(r.ctx), transfer.ErrStale)
		}
		r.fails(e.FetchAdd(r.ctx, old.Key, 0, 1).Wait(r.ctx), transfer.ErrStale)
	}
	local.holds(localSeed)
	old.holds(markerSeed)
	renewed.holds(markerSeed)
	r.check(r.reconnected(func() error { return r.put(local.all(), renewed.all()) }))
	renewed.holds(localSeed)
}

func junk(r *rig) {
	noise := make([]byte, 100<<10)
	_, _ = rand.NewChaCha8([32]byte{}).Read(noise) // never fails
	halfHello := []byte{22, 3, 1, 2, 0, 1, 0, 1, 252, 3, 3}
	for _, data := range [][]byte{nil, {0}, []byte("GET / HTTP/1.1\r\n\r\n"), halfHello, noise} {
		conn := testutil.Must(net.Dial("tcp", HostPort(r.there.address)))(r.T)
		r.Cleanup(func() { conn.Close() })
		r.check(conn.SetDeadline(time.Now().Add(patience)))
		_, _ = conn.Write(data) // The listener may hang up at once.
	}
	r.works()
	r.endpoint = r.connect(r.there.address, r.setup.Path)
	r.works()
}
