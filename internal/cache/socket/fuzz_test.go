package socket_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
)

// stamp puts the epoch, which no fuzzer could guess, into whatever looks like a frame.
func stamp(stream []byte, epoch uint64) []byte {
	const headerBytes = 21
	stream = slices.Clone(stream)
	for at := 0; at+headerBytes <= len(stream); at += headerBytes + int(binary.LittleEndian.Uint32(stream[at:])) {
		binary.LittleEndian.PutUint64(stream[at+5:], epoch)
	}
	return stream
}

// FuzzConnection sends anything after a good Hello. Once that client has gone, the whole arena has to be usable.
func FuzzConnection(f *testing.F) {
	begin := func(store bool, lease uint64, key byte, bytes int64) *socket.Begin {
		return &socket.Begin{Store: store, Wait: key > 1, Requests: []proto.Request{
			{Lease: lease, Part: proto.Part{Shelf: shelf, Key: proto.Key{key}}, Parent: proto.Key{key - 1}, Bytes: bytes},
		}}
	}
	end := func(lease uint64) *socket.End {
		return &socket.End{Endings: []proto.Ending{{Lease: lease, Moved: true}}}
	}
	endAs := func(lease uint64, form proto.Form, damaged bool) *socket.End {
		return &socket.End{Endings: []proto.Ending{{Lease: lease, Moved: true, Form: form, Damaged: damaged}}}
	}
	for _, messages := range [][]socket.Message{
		{begin(true, 1, 1, 9000), endAs(1, proto.Form{Codec: 1, Bytes: 10}, false), begin(false, 2, 1, 9000), begin(false, 3, 1, 9000), endAs(2, proto.Form{}, true), endAs(3, proto.Form{}, true)},
		{begin(true, 1, 1, 9000), endAs(1, proto.Form{Codec: 1, Bytes: 1 << 40}, false), begin(true, 2, 1, 9000), endAs(2, proto.Form{Bytes: -1}, true)},
		{&socket.Subscribe{}, begin(true, 1, 1, 5000), end(1), lookup(1, 2), begin(false, 3, 1, 5000), &socket.Release{Hold: 2}, &socket.Flush{}},
		{begin(true, 1, 1, ramBytes), begin(true, 2, 2, 1), begin(false, 3, 1, ramBytes), end(1), end(2), end(3), &socket.GetStats{}},
		{begin(true, 1, 1, -1), begin(true, 1, 1, 1), begin(true, 1, 2, 1), end(9), &socket.Lookup{}, &socket.Ping{}, &socket.Answer{}},
	} {
		var stream []byte
		for call, m := range messages {
			stream = socket.Append(stream, socket.Frame{Call: uint64(call), Message: m})
		}
		f.Add(stream)
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		s := servertest.Start(t, inRAM)
		p := connect(t, s)
		go func() {
			_, _ = p.Write(stamp(stream, p.epoch)) // The server may hang up before the end.
			_ = p.CloseWrite()
		}()
		p.awaitHangUp()
		p.signalDrained()

		good, unguessed := connect(t, s), proto.Part{Shelf: shelf}
		binary.LittleEndian.PutUint64(unguessed.Key[:], p.epoch)
		good.send(&socket.Begin{Store: true, Wait: true, Requests: []proto.Request{{Lease: 1, Part: unguessed, Bytes: ramBytes}}})
		good.granted()
		await(t, s, func(s proto.Stats) bool { return s.Clients == 1 && s.Holds+s.Chunks+s.QueuedStores == 0 })
	})
}
