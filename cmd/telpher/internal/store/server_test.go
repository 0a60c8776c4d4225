package store

import (
	"context"
	"log/slog"
	"path/filepath"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/cmd/telpher/internal/model"
	"github.com/telpher-io/telpher/cmd/telpher/internal/replay"
	"github.com/telpher-io/telpher/cmd/telpher/internal/workload"
	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

func TestBesideABusyServer(t *testing.T) {
	dir, path, log := t.TempDir(), filepath.Join(t.TempDir(), "s"), slog.New(slog.DiscardHandler)
	ctx, stop := context.WithCancel(t.Context())
	cache := testutil.Must(owner.Open(ctx, owner.Config{RAMBytes: 256 << 10, Dirs: []string{dir}, CapacityBytes: 1 << 20, Socket: path}))(t)
	listener := testutil.Must(socket.Listen(ctx, path, ""))(t)
	var serving errgroup.Group
	serving.Go(func() error {
		defer listener.Close()
		socket.Serve(ctx, listener, cache, log)
		return cache.Close(context.WithoutCancel(ctx))
	})
	defer func() { stop(); testutil.Check(t, serving.Wait()) }()

	// Each pass runs while the client goes on to its next requests, and the server writes and evicts.
	var passes errgroup.Group
	passes.SetLimit(1)
	requests, removed := 0, 0
	options := replay.Options{Device: "host", Cache: kvcache.Options{Server: path, Logger: log}, Progress: func() {
		if requests++; requests%10 != 0 {
			return
		}
		pass := requests / 10
		passes.Go(func() error {
			r, err := inspectAndPrune(t, dir, pass)
			if r != nil {
				removed += r.RemovedChunks
			}
			return err
		})
	}}
	options.Shape = testutil.Must(replay.NewShape(testutil.Must(model.Load("tiny"))(t), 2, model.ChunkBlocks, 32<<10))(t)
	report, err := replay.Run(ctx, workload.Chat(1, 150), options)
	testutil.Check(t, passes.Wait())
	testutil.Check(t, err)
	stats := cache.Stats()
	if removed == 0 || report.Mismatches > 0 || report.Disk.Hits == 0 || stats.MissingParts == 0 ||
		stats.CorruptParts+stats.FailedWrites+stats.FailedReads+stats.DirsDown > 0 {
		t.Errorf("%d chunks were removed: %+v, %+v", removed, report, stats)
	}
}

func inspectAndPrune(t *testing.T, dir string, pass int) (*Removal, error) {
	s, err := Open(t.Context(), dir, quiet)
	if err != nil {
		return nil, err
	}
	if verdict, err := s.Verify(t.Context()); err != nil || verdict.Corrupt > 0 {
		t.Errorf("verifying: %+v, %v", verdict, err)
	}
	identities := s.Identities()
	if pass%5 == 0 && len(identities) > 0 {
		owners := s.Reach(t.Context(), "")
		defer owners.Close()
		r, err := s.Remove(t.Context(), owners, identities[0])
		if err == nil && len(r.Remains) > 0 {
			t.Errorf("removing leaves %q", r.Remains)
		}
		return r, err
	}
	return s.Trim(t.Context(), 512<<10)
}
