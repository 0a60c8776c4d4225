package shared_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"os"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/chaos"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/shared"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/testutil"
)

const (
	partBytes = 28 << 10
	fileBytes = 32 << 10
	MiB       = 1 << 20
	quickBeat = 20 * time.Millisecond
)

var shelf = proto.Shelf{Ranks: 1}

func TestMain(m *testing.M) {
	if spec := os.Getenv(writerVariable); spec != "" {
		fmt.Fprintln(os.Stderr, "a writer ended:", writeFlatOut(spec))
		os.Exit(1)
	}
	m.Run()
}

// A host is one owner's opening of a directory.
type host struct{ tier.Tier }

func open(ctx context.Context, o shared.Options) (host, error) {
	o.FS, o.Threads = cmp.Or[vfs.FS](o.FS, vfs.OS{}), 4
	o.CapacityBytes, o.Beat = cmp.Or(o.CapacityBytes, 1<<30), cmp.Or(o.Beat, time.Minute)
	opened, err := tier.PluginOf(shared.Backend(o)).Open(ctx, tier.Env{Scheduler: sched.Real{}, Log: slog.New(slog.DiscardHandler)})
	return host{opened}, err
}

func start(t testing.TB, o shared.Options) host {
	t.Helper()
	h := testutil.Must(open(t.Context(), o))(t)
	t.Cleanup(func() { testutil.Check(t, h.Close()) })
	return h
}

func part(n int) proto.Part {
	p := proto.Part{Shelf: shelf}
	binary.LittleEndian.PutUint64(p.Key[:], uint64(n+1))
	return p
}

func content(p proto.Part) []byte { return bytes.Repeat(p.Key[:8], partBytes/8) }

func (h host) write(ctx context.Context, p proto.Part) error {
	return h.Write(ctx, format.Header{Part: p, Form: proto.Form{Bytes: partBytes}, PlainBytes: partBytes}, tier.Memory{Buffers: [][]byte{content(p)}, Progress: func() {}})
}

func (h host) fill(t testing.TB, from, to int) {
	t.Helper()
	for n := from; n < to; n++ {
		testutil.Check(t, h.write(t.Context(), part(n)))
	}
}

func (h host) read(ctx context.Context, p proto.Part) error {
	data := make([]byte, partBytes)
	_, err := h.Read(ctx, p, partBytes, tier.Memory{Buffers: [][]byte{data}, Progress: func() {}})
	if err == nil && !bytes.Equal(data, content(p)) {
		panic("wrong bytes")
	}
	return err
}

func (h host) has(t testing.TB, n int) bool {
	t.Helper()
	return len(testutil.Must(h.Find(t.Context(), tier.Query{Shelves: []proto.Shelf{shelf}, Keys: []proto.Key{part(n).Key}}))(t)) == 1
}

func (h host) usedBytes() int64 {
	used, _, _ := h.Tier.(tier.Capped).Usage()
	return used
}

// measure tries until no file has vanished under it.
func measure(t testing.TB, dir string) (usage chaos.Usage) {
	t.Helper()
	testutil.Eventually(t, "a quiet moment", func() bool {
		var err error
		usage, err = chaos.Measure([]string{dir})
		return err == nil
	})
	return usage
}

func want(t testing.TB, ok bool, format string, args ...any) {
	t.Helper()
	if !ok {
		t.Fatalf(format, args...)
	}
}
