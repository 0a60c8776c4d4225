package sim

import (
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

var half = proto.Form{Codec: 1, Bytes: chunkBytes / 2}

func (s site) storeAs(p prompt, form proto.Form) error {
	return firstError(s.try(job{store: true, wait: true, parts: p.parts(), form: func(int64) proto.Form { return form }}))
}

func TestEachTierKeepsTheForm(t *testing.T) {
	for _, from := range []proto.Tier{proto.Disk, proto.Peer, proto.Shared, proto.S3} {
		play(t, func(s scene) {
			var a site
			switch p := chunks(1, 4); from {
			case proto.Disk:
				a = s.site(owner.Config{}, newDisk())
			case proto.Shared:
				a = s.site(owner.Config{SharedCapacityBytes: 8 * MiB})
			case proto.Peer:
				testutil.Check(t, s.open(owner.Config{}).storeAs(p, half))
				fallthrough
			default:
				a = s.site(owner.Config{})
				a.peers, a.uploads = from == proto.Peer, from == proto.S3
			}
			figures := func() proto.TierStats {
				f := a.stats()
				if from != proto.Disk {
					return *f.Backend(from)
				}
				return proto.TierStats{ReadBytes: f.ReadBytes, ReadPlainBytes: f.ReadPlainBytes, WrittenBytes: f.WrittenBytes, WrittenPlainBytes: f.WrittenPlainBytes}
			}
			sizes := [2]int64{2 * chunkBytes, 4 * chunkBytes}
			if from != proto.Peer {
				testutil.Check(t, a.reopen().storeAs(chunks(1, 4), half))
				testutil.Check(t, a.flush())
				testutil.Equal(t, "bytes stored", [2]int64{a.stats().StoredEncodedBytes, a.stats().StoredBytes}, sizes)
				testutil.Equal(t, "bytes written", [2]int64{figures().WrittenBytes, figures().WrittenPlainBytes}, sizes)
			}
			for _, it := range a.reopen().try(job{parts: chunks(1, 4).parts()}) {
				testutil.Check(t, it.err)
				testutil.Equal(t, "the form is kept, by the tier", it.form == half && it.tier == from, true)
			}
			s.sleep(time.Millisecond)
			testutil.Equal(t, "bytes read", [2]int64{figures().ReadBytes, figures().ReadPlainBytes}, sizes)
			testutil.Equal(t, "bytes in the arena", [2]int64{a.stats().RAMBytes, a.stats().RAMPlainBytes}, sizes)
			testutil.Equal(t, "bytes loaded", [2]int64{a.stats().LoadedEncodedBytes, a.stats().LoadedBytes}, sizes)
		})
	}
}

func TestCapsCountStoredBytes(t *testing.T) {
	play(t, func(s scene) {
		// The last store needs room for its plain bytes.
		a := s.open(owner.Config{RAMBytes: 16 * chunkBytes})
		for name := range 31 {
			testutil.Check(t, a.storeAs(chunks(name, 1), half))
		}
		testutil.Equal(t, "chunks", a.stats().Chunks, 31)

		b := s.open(owner.Config{CapacityBytes: 32 * chunkBytes}, newDisk())
		testutil.Check(t, b.storeAs(chunks(1, 48), half))
		testutil.Check(t, b.flush())
		testutil.Equal(t, "tiers", b.reopen().tiers(chunks(1, 48)), strings.Repeat("d", 48))
	})
}

func TestAReadOfAnIndexedFileEvictsNoMoreThanItNeeds(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{RAMBytes: 4 * chunkBytes}, newDisk())
		testutil.Check(t, a.storeAs(chunks(1, 8), half))
		testutil.Check(t, a.flush())
		a.reopen().load(chunks(1, 8), proto.Disk)
		testutil.Equal(t, "tiers", a.tiers(chunks(1, 8)), "rrrrrrrr")
	})
}

func TestAnImpossibleFormIsRefused(t *testing.T) {
	play(t, func(s scene) {
		a := s.open(owner.Config{}, newDisk())
		for _, form := range []proto.Form{{Codec: 1}, {Codec: 1, Bytes: -1}, {Codec: 1, Bytes: chunkBytes + 1}, {Bytes: chunkBytes - 1}} {
			testutil.WantError(t, a.storeAs(chunks(1, 1), form), proto.ErrInvalid, "cannot be stored")
			testutil.Equal(t, "tiers", a.tiers(chunks(1, 1)), "n")
			testutil.Equal(t, "bytes counted", a.stats().RAMBytes+a.stats().StoredBytes, 0)
		}
	})
}

func TestAnUndecodablePartLeavesEveryTier(t *testing.T) {
	for _, whileWritten := range []bool{false, true} {
		play(t, func(s scene) {
			disk, p := newDisk(), chunks(1, 1)
			a := s.site(owner.Config{SharedCapacityBytes: 8 * MiB}, disk)
			a.uploads = true
			a.reopen()
			files := func() int { return len(chunkFiles(disk)) + len(chunkFiles(s.shared)) + len(chunkFiles(s.bucket)) }
			blocked, release := a.block(func(c *vfs.Call) bool {
				return whileWritten && c.Op == vfs.OpWrite && strings.HasSuffix(c.Path, ".tmp")
			})
			testutil.Check(t, a.storeAs(p, proto.Form{Codec: undecodable, Bytes: 5000}))
			a.soon(time.Second, "its three writes", func() bool { return *blocked+files() == 3 })

			testutil.WantError(t, firstError(a.try(job{parts: p.parts()})), errUndecodable, "")
			s.sleep(time.Second / 10)
			testutil.Equal(t, "tiers", a.tiers(p), "n")
			if whileWritten {
				testutil.WantError(t, firstError(a.try(job{parts: p.parts()})), proto.ErrCorrupt, "could not decode")
				testutil.WantError(t, a.storeAs(p, half), proto.ErrDropped, "still being written")
			}
			release()
			testutil.Check(t, a.flush())
			a.soon(time.Second, "it to be gone", func() bool { return files() == 0 && a.stats().RAMBytes == 0 })
			testutil.Equal(t, "corrupt parts", a.stats().CorruptParts, 1)

			a.keep(p)
			a.reopen().load(p, proto.Disk)
		})
	}
}
