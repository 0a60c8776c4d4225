package main

import (
	"context"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/kvcache"
)

// An engine has one chunk for each block of a tensor, and stays connected to whichever server has the socket.
type engine struct {
	testing.TB
	cache     *kvcache.Cache
	namespace *kvcache.Namespace
	worker    *kvcache.Worker
	blocks    []byte
	chunks    []kvcache.Chunk
	keys      []kvcache.Key
}

func startEngine(t testing.TB, path string, chunks int, chunkBytes int64) *engine {
	e := &engine{TB: t}
	tensor := testutil.Must(devicetest.Open(t, "host").Alloc(device.Local, int64(chunks)*chunkBytes))(t)
	e.cache = testutil.Must(kvcache.Open(t.Context(), kvcache.Options{Server: path, Logger: slog.New(slog.DiscardHandler)}))(t)
	t.Cleanup(func() {
		_ = e.cache.Close(context.Background()) // The server may have gone first.
		testutil.Check(t, tensor.Free())
	})
	e.namespace = testutil.Must(e.cache.Namespace(kvcache.Identity{Model: "m", Groups: []kvcache.Group{{PageBytes: []int64{chunkBytes}, ChunkBlocks: 1}}}))(t)
	e.worker = testutil.Must(e.namespace.Attach(kvcache.Layout{Groups: [][]kvcache.Tensor{{{Memory: tensor}}}}))(t)
	for i := range chunks {
		e.keys = append(e.keys, kvcache.Key{byte(i), byte(i >> 8), 1})
		e.chunks = append(e.chunks, kvcache.Chunk{Key: e.keys[i], Blocks: []int{i}})
	}
	e.blocks = tensor.Bytes()
	copy(e.blocks, testutil.RandomBytes(1, len(e.blocks)))
	testutil.Must(testutil.Must(e.worker.Store(t.Context(), e.chunks, kvcache.JobOptions{Wait: true}))(t).Wait(t.Context()))(t)
	return e
}

// wantHits waits for a server with so much RAM, which has to have all the chunks.
func (e *engine) wantHits(ramBytes int64, since time.Time) {
	e.Helper()
	testutil.Eventually(e, "the hits", func() bool {
		stats, _ := e.cache.Stats(e.Context()) // It is down for a moment.
		return stats.RAMCapacityBytes == ramBytes && testutil.Must(e.namespace.Lookup(e.Context(), e.keys, kvcache.LookupOptions{}))(e).Prefix == len(e.keys)
	})
	e.Logf("all hit again after %v", time.Since(since))
	clear(e.blocks)
	testutil.Must(testutil.Must(e.worker.Load(e.Context(), e.chunks, kvcache.JobOptions{}))(e).Wait(e.Context()))(e)
	testutil.WantBytes(e, e.blocks, testutil.RandomBytes(1, len(e.blocks)))
}

func startServing(t *testing.T, command serveCommand) (ended <-chan error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(t.Context()))
	result, done := make(chan error, 1), make(chan struct{})
	go func() {
		defer close(done)
		result <- command.Run(ctx)
	}()
	t.Cleanup(func() { cancel(); <-done })
	return result
}

func TestClientsGoOnThroughReplacements(t *testing.T) {
	// Of two segments, the first is shared, and the second is copied since it changes its size.
	command := serveCommand{Socket: servertest.SocketPath(t), RAM: 280 << 20, Replace: true}
	first := startServing(t, command)
	testutil.Eventually(t, "the server", func() bool {
		return ServerFlag{command.Socket}.use(t.Context(), func(*kvcache.Cache) error { return nil }) == nil
	})
	e := startEngine(t, command.Socket, 66, 4<<20)

	// A successor fails once it has been given everything.
	began := time.Now()
	failing := testutil.Must(socket.TakeOver(t.Context(), command.Socket, ""))(t)
	failing.Abort(context.Canceled)
	failing.Legacy.Arena.Release()
	e.wantHits(int64(command.RAM), began)

	command.RAM, began = 300<<20, time.Now()
	startServing(t, command)
	e.wantHits(int64(command.RAM), began)
	testutil.Check(t, <-first)
}

func TestAServerWithBrokenDirectoriesGoesOnAfterItsSuccessorFails(t *testing.T) {
	top := filepath.Join(t.TempDir(), "mount")
	command := serveCommand{Socket: servertest.SocketPath(t), RAM: 16 << 20, Dir: []string{top + "/own"}, SharedDir: top + "/shared", SharedCapacity: 64 << 20}
	testutil.Check(t, os.Mkdir(top, 0o700))
	startServing(t, command)
	testutil.Eventually(t, "the server", func() bool {
		return ServerFlag{command.Socket}.use(t.Context(), func(*kvcache.Cache) error { return nil }) == nil
	})
	e := startEngine(t, command.Socket, 2, 1<<20)
	testutil.Check(t, e.cache.Flush(t.Context()))
	before := testutil.Must(e.cache.Stats(t.Context()))(t)
	testutil.Check(t, os.Rename(top, top+".gone"))
	testutil.Check(t, os.WriteFile(top, nil, 0o600))

	failing := testutil.Must(socket.TakeOver(t.Context(), command.Socket, ""))(t)
	failing.Abort(context.Canceled)
	failing.Legacy.Arena.Release()
	e.wantHits(int64(command.RAM), time.Now())
	after := testutil.Must(e.cache.Stats(t.Context()))(t)
	testutil.Equal(t, "directories down", after.DirsDown, 1)
	testutil.Equal(t, "the capacity", after.DiskCapacityBytes, before.DiskCapacityBytes)
}

// BenchmarkReplace is how long a client that looks up every millisecond goes without hits, with 30,000 chunks in RAM and in files.
func BenchmarkReplace(b *testing.B) {
	path, dir := servertest.SocketPath(b), b.TempDir()
	serve := func() *exec.Cmd {
		server := exec.Command("telpher", "serve", "--replace", "--ram=2GiB", "--socket", path, "--dir", dir)
		testutil.Check(b, server.Start())
		b.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
		return server
	}
	old := serve()
	testutil.Eventually(b, "the server", func() bool {
		return ServerFlag{path}.use(b.Context(), func(*kvcache.Cache) error { return nil }) == nil
	})
	e := startEngine(b, path, 30_000, 4<<10)
	testutil.Check(b, e.cache.Flush(b.Context()))
	await := func(hits int) time.Time {
		for testutil.Must(e.namespace.Lookup(b.Context(), e.keys[:1], kvcache.LookupOptions{}))(b).Prefix != hits {
			time.Sleep(time.Millisecond)
		}
		return time.Now()
	}
	var gaps []float64
	for b.Loop() {
		next := serve()
		lost := await(0)
		gaps = append(gaps, await(1).Sub(lost).Seconds())
		testutil.Check(b, old.Wait())
		old = next
		testutil.Eventually(b, "the index", func() bool { return testutil.Must(e.cache.Stats(b.Context()))(b).DirsIndexing == 0 })
	}
	b.ReportMetric(slices.Min(gaps), "least-s")
	b.ReportMetric(slices.Max(gaps), "most-s")
}
