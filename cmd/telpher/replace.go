package main

import (
	"context"
	"errors"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/socket"
)

// resumePause is how long a server that has to go on leaves its failed successor to let go of the directories and ports.
const resumePause = 50 * time.Millisecond

// takeOver starts in the place of the server on the socket.
func (s *serving) takeOver(ctx context.Context) error {
	t, err := socket.TakeOver(ctx, s.Socket, s.Group)
	if err != nil {
		return err
	}
	defer func() { go t.Legacy.Arena.Release() }() // Clients are waiting.
	if err = s.startMonitor(ctx); err == nil {
		err = s.open(ctx, t.Legacy)
	}
	if err == nil {
		err = context.Cause(ctx)
	}
	if err == nil {
		err = t.Commit()
	}
	if err != nil {
		if s.closeMonitor(); s.cache != nil {
			err = errors.Join(err, s.cache.Close(ctx))
		}
		t.Abort(err)
		return err
	}
	s.listener = t.Listener
	s.log.Info("took over", "chunks_in_ram", s.cache.Inherit(), "of", len(t.Legacy.Chunks))
	return nil
}

// giveWay hands over to a successor. If that fails, this server becomes its own successor, and goes on.
func (s *serving) giveWay(ctx context.Context, successor *socket.Successor) (goesOn bool, err error) {
	s.closeMonitor()
	retired := s.cache
	legacy := retired.Bequeath(ctx)
	defer func() {
		if goesOn {
			go retired.Withdraw() // Clients are waiting.
		} else {
			retired.Withdraw()
		}
	}()
	defer legacy.Arena.Release()
	if err = successor.Bequeath(ctx, legacy); err == nil {
		s.log.Info("replaced", "chunks_in_ram", len(legacy.Chunks))
		return false, nil
	}
	s.log.Error("the new server has failed, so this one goes on", "error", err)
	return s.resume(ctx, legacy), nil
}

// resume keeps trying, since a successor that hangs may still have the directories. It gives up only when ctx ends.
func (s *serving) resume(ctx context.Context, legacy *owner.Legacy) bool {
	// The default capacity would be measured without a directory that is down now.
	s.config.Resuming, s.config.CapacityBytes = true, s.cache.Caps().DiskBytes
	for tries, reported := 0, ""; ctx.Err() == nil; tries++ {
		err := s.startMonitor(ctx)
		// Serving matters more than the metrics.
		if err != nil && time.Duration(tries)*resumePause > time.Second {
			s.log.Error("goes on without metrics", "error", err)
			err = nil
		}
		if err == nil {
			err = s.open(ctx, legacy)
		}
		if err == nil {
			s.cache.Inherit()
			return true
		} else if tries > 0 && err.Error() != reported {
			reported = err.Error()
			s.log.Error("cannot go on yet, and keeps trying: stop the new server if it still runs", "error", err)
		}
		time.Sleep(resumePause)
	}
	return false
}
