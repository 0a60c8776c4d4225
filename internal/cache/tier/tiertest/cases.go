package tiertest

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/tier"
)

const (
	small = 4100
	large = 2<<20 + 12345
)

var cases = []struct {
	name string
	run  func(*trial)
}{
	{"RoundTrips", roundTrips},
	{"Forms", forms},
	{"Format1", format1},
	{"Expiry", expiry},
	{"Walk", walk},
	{"Discard", discard},
	{"Records", records},
	{"Ranks", ranks},
	{"Shelves", shelves},
	{"PrefixAndEach", prefixAndEach},
	{"LongPrefix", longPrefix},
	{"Damage", damage},
	{"OtherSize", otherSize},
	{"GoneAfterFind", goneAfterFind},
	{"RacingWriters", racingWriters},
	{"Cancel", cancel},
	{"DownAndBack", downAndBack},
	{"LateBytes", lateBytes},
}

func (r *trial) plain() []proto.Shelf { return []proto.Shelf{r.shelf(0, 1)} }

// roundTrips reads without a Find, as a load without a lookup does.
func roundTrips(r *trial) {
	for i, size := range []int64{1, 4095, 4096, small, 64 << 10, 512<<10 + 1, large, 17<<20 + 3} {
		part := r.part(byte(1 + i))
		r.plant(part, size)
		r.check(r.read(r.Context(), part, size))
	}
	r.wantError(r.read(r.Context(), r.part(99), small), proto.ErrNotFound)
}

// forms has parts end on and around the edges of pages, pieces and ranges.
func forms(r *trial) {
	for i, size := range []int64{1, 4096, 512 << 10, 1<<20 - 4096, 1<<20 - 1, 1 << 20, 1<<20 + 1, 2 << 20, large - 1, large} {
		h := header(r.part(byte(1+i)), large)
		h.Form, h.Part.Shelf.Tenant = proto.Form{Codec: uint8(1 + i), Tokens: uint32(256 + i), Bytes: size}, proto.Tenant{7}
		r.check(r.tryPlant(h))
		r.check(r.readInto(r.Context(), r.place(large), h))
	}
}

func format1(r *trial) {
	old := header(r.part(1), large)
	old.Format1 = true
	r.check(r.tryPlant(old))
	r.plant(r.part(2), large)
	r.wantFound("11", false, r.plain(), 1, 2)
	r.check(errors.Join(r.read(r.Context(), r.part(1), large), r.read(r.Context(), r.part(2), large)))
}

func expiry(r *trial) {
	if r.readOnly {
		r.Skip("the tier keeps no headers")
	}
	past, future := header(r.part(1), small), header(r.part(2), small)
	past.Form.Expiry, future.Form.Expiry = time.Now().Unix()-1, time.Now().Unix()+3600
	r.check(errors.Join(r.tryPlant(past), r.tryPlant(future)))
	found, err := r.tier.Find(r.Context(), tier.Query{Shelves: r.plain(), Keys: []proto.Key{{1}, {2}}, Each: true, Expiring: true})
	if r.check(err); !slices.Equal(found, []bool{false, true}) {
		r.Errorf("of a part that has expired and one that has not, it finds %v", found)
	}
	r.wantError(r.read(r.Context(), r.part(1), small), proto.ErrNotFound)
	r.plant(r.part(1), small)
	r.check(errors.Join(r.read(r.Context(), r.part(1), small), r.readInto(r.Context(), r.place(small), future)))
}

// walk has two tenants with the same keys, and erases one.
func walk(r *trial) {
	walker, ok := r.tier.(tier.Walker)
	if !ok {
		r.Skip("the tier is no Walker")
	}
	own := r.part(1)
	own.Shelf.Tenant = proto.Tenant{7}
	r.plant(r.part(1), small)
	r.wantFound("0", true, []proto.Shelf{own.Shelf}, 1)
	r.plant(own, large)
	if h, err := walker.Describe(r.Context(), own); err != nil || h.PlainBytes != large || h.Part != own {
		r.Fatalf("it is described as %+v, %v", h, err)
	}
	stems := []proto.Stem{r.namespace.Stem()}
	covered := func(of proto.Selection) (all []tier.Stored) {
		r.check(walker.Walk(r.Context(), of, func() {}, func(files []tier.Stored) error {
			all = append(all, slices.DeleteFunc(files, func(file tier.Stored) bool { return !of.Covers(file.Part.Shelf) })...)
			return nil
		}))
		return all
	}
	theirs := covered(proto.Selection{Stems: stems, Tenant: &own.Shelf.Tenant})
	if both := covered(proto.Selection{Stems: stems}); len(both) != 2 || len(theirs) != 1 || theirs[0].Part != own {
		r.Fatalf("a walk shows %v, and for one tenant %v", both, theirs)
	}
	r.check(errors.Join(walker.Erase(r.Context(), theirs[0]), walker.Erase(r.Context(), theirs[0]), walker.Settle(func() {})))
	r.wantFound("0", true, []proto.Shelf{own.Shelf}, 1)
	r.wantFound("1", true, r.plain(), 1)
	_, err := walker.Describe(r.Context(), own)
	r.wantError(err, proto.ErrNotFound)
}

func discard(r *trial) {
	discarder, ok := r.tier.(tier.Discarder)
	if !ok {
		r.Skip("the tier is no Discarder")
	}
	r.plant(r.part(1), small)
	r.plant(r.part(2), small)
	discarder.Discard(r.Context(), r.part(1))
	discarder.Discard(r.Context(), r.part(3))
	r.wantFound("010", true, r.plain(), 1, 2, 3)
}

func records(r *trial) {
	recorder, ok := r.tier.(tier.Recorder)
	if !ok {
		r.Skip("the tier is no Recorder")
	}
	r.plant(r.part(1), small)
	first := proto.Record{Digest: r.namespace, Label: "old", Split: "1"}
	renamed, second, foreign := first, first, first
	renamed.Label, second.Split, second.Fields = "new", "2", []proto.Field{{Value: strings.Repeat("v", proto.MaxFieldsBytes)}}
	foreign.Digest[0]++
	_, err := recorder.ReadRecord(r.Context(), first.Name())
	r.wantError(err, proto.ErrNotFound)
	for _, record := range []*proto.Record{&first, &renamed, &renamed, &second, &foreign} {
		r.check(recorder.WriteRecord(r.Context(), record, func() {}))
	}
	listed, err := recorder.ListRecords(r.Context(), new(r.namespace.Stem()))
	if r.check(err); len(listed) != 2 {
		r.Fatalf("the identity's records are %+v", listed)
	}
	for _, stored := range listed {
		got, err := recorder.ReadRecord(r.Context(), stored.Name)
		if r.check(err); !got.Equal(&renamed) && !got.Equal(&second) || stored.Bytes != int64(len(format.EncodeRecord(&got))) {
			r.Errorf("%+v reads as %.100v", stored, got)
		}
	}
}

func ranks(r *trial) {
	shelf := []proto.Shelf{r.shelf(0, 3)}
	for key, missing := range []uint8{0, 1, 2, 3} {
		for rank := range uint8(3) {
			if rank != missing {
				r.plant(proto.Part{Shelf: shelf[0], Key: proto.Key{byte(1 + key)}, Rank: rank}, small)
			}
		}
	}
	r.wantFound("0001", true, shelf, 1, 2, 3, 4)
	r.wantFound("1", false, shelf, 4, 3)
	for rank := range uint8(3) {
		r.check(r.read(r.Context(), proto.Part{Shelf: shelf[0], Key: proto.Key{4}, Rank: rank}, small))
	}
	r.wantError(r.read(r.Context(), proto.Part{Shelf: shelf[0], Key: proto.Key{2}, Rank: 1}, small), proto.ErrNotFound)
}

func shelves(r *trial) {
	first, second, foreign := r.shelf(0, 1), r.shelf(1, 1), r.shelf(0, 1)
	foreign.Namespace[15]++
	for _, part := range []proto.Part{
		{Shelf: first, Key: proto.Key{1}}, {Shelf: second, Key: proto.Key{1}}, {Shelf: first, Key: proto.Key{2}}, {Shelf: second, Key: proto.Key{3}},
	} {
		r.plant(part, small)
		r.check(r.read(r.Context(), part, small))
	}
	r.wantFound("100", true, []proto.Shelf{first, second}, 1, 2, 3)
	r.wantFound("101", true, []proto.Shelf{second}, 1, 2, 3)
	r.wantFound("000", true, []proto.Shelf{foreign}, 1, 2, 3)
	r.wantFound("000", true, []proto.Shelf{r.shelf(0, 2)}, 1, 2, 3)
}

func prefixAndEach(r *trial) {
	r.wantFound("", false, r.plain(), 1, 2)
	for _, key := range []byte{1, 2, 4, 5} {
		r.plant(r.part(key), small)
	}
	r.wantFound("11", false, r.plain(), 1, 2, 3, 4, 5, 6)
	r.wantFound("110110", true, r.plain(), 1, 2, 3, 4, 5, 6)
	r.wantFound("", false, r.plain(), 3, 4, 5)
	r.wantFound("1111", false, r.plain(), 5, 1, 1, 4)
	r.wantFound("", true, r.plain())
}

// longPrefix has a gap beyond the first batch of a tier that asks in batches.
func longPrefix(r *trial) {
	var keys []byte
	for key := byte(1); key <= 100; key++ {
		if keys = append(keys, key); key != 78 {
			r.plant(r.part(key), 1)
		}
	}
	r.wantFound(strings.Repeat("1", 77), false, r.plain(), keys...)
	r.wantFound(strings.Repeat("1", 77)+"0"+strings.Repeat("1", 22), true, r.plain(), keys...)
}

func damage(r *trial) {
	r.plant(r.part(9), small)
	for i, size := range []int64{1, small, large} {
		part := r.part(byte(1 + i))
		r.plant(part, size)
		r.Damage(part)
		r.wantError(r.read(r.Context(), part, size), proto.ErrCorrupt)
	}
	r.check(r.read(r.Context(), r.part(9), small))
	if !r.readOnly {
		r.plant(r.part(2), small)
		r.check(r.read(r.Context(), r.part(2), small))
	}
}

func otherSize(r *trial) {
	// The last is the stored size of a coded part.
	for i, size := range []int64{small - 1, small + 1, 1, large, large, small - small/3} {
		part := r.part(byte(1 + i))
		r.plant(part, small)
		r.wantError(r.read(r.Context(), part, size), proto.ErrCorrupt)
	}
}

func goneAfterFind(r *trial) {
	r.plant(r.part(1), small)
	r.plant(r.part(2), small)
	r.wantFound("11", false, r.plain(), 1, 2)
	r.Drop(r.part(2))
	r.wantError(r.read(r.Context(), r.part(2), small), proto.ErrNotFound)
	r.wantFound("1", false, r.plain(), 1, 2)
	r.check(r.read(r.Context(), r.part(1), small))
}

// racingWriters wants readers to see the whole part, in one writer's form, or none.
func racingWriters(r *trial) {
	part := r.part(1)
	if r.readOnly {
		r.wantError(r.write(r.Context(), header(part, small)), tier.ErrReadOnly)
	}
	var racers errgroup.Group
	plain, coded := header(part, large), header(part, large)
	coded.Form = proto.Form{Codec: 2, Bytes: large / 2}
	for _, h := range slices.Repeat([]format.Header{plain, coded}, 3) {
		racers.Go(func() error { return r.tryPlant(h) })
		racers.Go(func() error {
			if err := r.readInto(r.Context(), r.place(large), plain, coded); !errors.Is(err, proto.ErrNotFound) {
				return err
			}
			return nil
		})
	}
	r.check(racers.Wait())
	r.wantFound("1", false, r.plain(), 1)
	r.check(r.readInto(r.Context(), r.place(large), plain, coded))
}

func cancel(r *trial) {
	r.plant(r.part(1), large)
	ended, end := context.WithCancel(r.Context())
	end()
	_, err := r.find(ended, false, r.plain(), 1)
	r.wantError(err, context.Canceled)
	r.wantError(r.read(ended, r.part(1), large), context.Canceled)
	if !r.readOnly {
		r.wantError(r.write(ended, header(r.part(2), large)), context.Canceled)
	}
	r.wantFound("10", true, r.plain(), 1, 2)
	r.check(r.read(r.Context(), r.part(1), large))
}

func downAndBack(r *trial) {
	r.plant(r.part(1), small)
	r.wantFound("1", false, r.plain(), 1)
	restore := r.Outage()
	ctx, stop := context.WithTimeout(r.Context(), 2*time.Second)
	defer stop()
	var calls errgroup.Group
	calls.Go(func() error {
		if found, _ := r.find(ctx, false, r.plain(), 1); found != "" {
			return errors.New("a tier that is down found a key")
		}
		return nil
	})
	calls.Go(func() error {
		if err := r.read(ctx, r.part(1), small); err == nil || errors.Is(err, proto.ErrCorrupt) {
			return errors.Join(errors.New("a read from a tier that is down has to fail, and not as damage"), err)
		}
		return nil
	})
	calls.Go(func() error {
		if r.write(ctx, header(r.part(2), small)) == nil {
			return errors.New("a tier that is down took a write")
		}
		return nil
	})
	err := calls.Wait()
	restore()
	r.check(err)
	r.eventually("the tier to come back", func() bool {
		found, _ := r.find(r.Context(), false, r.plain(), 1)
		return found == "1" && r.read(r.Context(), r.part(1), small) == nil
	})
	r.plant(r.part(2), small)
	r.wantFound("11", false, r.plain(), 1, 2)
}

// lateBytes hands the memory of a cancelled read to another use, as the owner does, before its bytes arrive.
func lateBytes(r *trial) {
	const settling = 300 * time.Millisecond
	part, into := r.part(1), r.place(large)
	r.plant(part, large)
	r.wantFound("1", false, r.plain(), 1)
	resume := r.Stall()
	ctx, stop := context.WithTimeout(r.Context(), settling)
	defer stop()
	returned := make(chan error, 1)
	go func() {
		err := r.readInto(ctx, into, header(part, large))
		paintOver(into.Buffers)
		returned <- err
	}()
	wait := patience
	if r.Uninterruptible {
		wait = 2 * settling
	}
	select {
	case err := <-returned:
		resume()
		r.wantError(err, context.DeadlineExceeded)
	case <-time.After(wait):
		resume()
		if <-returned; !r.Uninterruptible {
			r.Fatal("a stalled read outlasted its context")
		}
	}
	again := r.place(large)
	r.eventually("reads to work again", func() bool { return r.readInto(r.Context(), again, header(part, large)) == nil })
	time.Sleep(settling)
	if !painted(into.Buffers) {
		r.Fatal("bytes arrived after Read had returned")
	}
}
