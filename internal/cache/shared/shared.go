// Package shared is a directory that the owners of several hosts use at once, as a tier.
//
// It needs no lock, no notification and no common clock. Nobody has an index: a lookup asks the
// file system. For the cap, each owner keeps an account in a file of its own, and writes a claim
// there before it reads the others'. Of two that race, at least one sees the other, and evicts.
package shared

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/seal"
	"github.com/telpher-io/telpher/internal/cache/tier"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

// parallelCalls is how many files are looked at, or removed, at once.
const parallelCalls = 16

// Options configure a shared directory. All but DirectIO and Ties are required.
type Options struct {
	Dir           string
	CapacityBytes int64
	FS            vfs.FS
	Threads       int
	DirectIO      bool
	// Beat is the time between an owner's signs of life, and how long opening waits for the mount.
	Beat time.Duration
	Ties *drive.Ties
}

// A directory is one owner's use of it.
type directory struct {
	Options
	log       *slog.Logger
	scheduler sched.Scheduler
	drive     *drive.Drive
	// running keeps files that are being written, which cannot be evicted, from taking the whole capacity.
	running inFlight
	touches touches

	life       context.Context
	end        context.CancelFunc
	background sched.Group
	closing    sync.Once

	// turn has a token, which is needed to write this owner's account, to read the others', and to evict.
	turn chan struct{}
	// crowdedUntil is when to try again after there were too many owners. The turn guards it.
	crowdedUntil time.Time
	// steps counts the progress of whatever writes may be waiting for.
	steps     atomic.Int64
	evictions atomic.Int64
	// staying has Close leave the account open.
	staying atomic.Bool

	// mu guards what follows, and is never held across I/O.
	mu sync.Mutex
	// books is nil until the owner has joined.
	books *books
	// census is the one that is running, if any.
	census *census
}

// Backend returns the tier, to be opened by an owner.
func Backend(o Options) tier.Backend {
	return tier.NewBackend(tier.Plugin{Kind: proto.Shared, Open: func(ctx context.Context, env tier.Env) (tier.Tier, error) {
		d := newDirectory(o, env)
		if err := d.start(ctx, env.Resuming); err != nil {
			return nil, fmt.Errorf("directory %s: %w", o.Dir, err)
		}
		return d, nil
	}})
}

func newDirectory(o Options, env tier.Env) *directory {
	d := &directory{Options: o, log: env.Log, scheduler: env.Scheduler, running: inFlight{door: sched.Tokens(1)}, turn: sched.Tokens(1)}
	d.drive = drive.New(o.Dir, drive.Options{FS: o.FS, Scheduler: env.Scheduler, Threads: o.Threads, DirectIO: o.DirectIO, Keys: env.Keys, Log: env.Log, Sharer: d.id, TTL: env.TTL, Ties: o.Ties})
	d.life, d.end = context.WithCancel(context.Background())
	return d
}

// start fails for a mistake, but not for a mount that is down: that is joined when it is back.
func (d *directory) start(ctx context.Context, resuming bool) error {
	var outcome error
	joined := make(chan struct{})
	d.background.Go(d.scheduler, func() {
		outcome = d.Prepare(d.life, func() {})
		close(joined)
		d.tend()
	})
	err := fmt.Errorf("no answer for %v: %w", d.Beat, context.DeadlineExceeded)
	if sched.AwaitFor(ctx, d.scheduler, joined, d.Beat) {
		err = outcome
	} else if ctx.Err() != nil {
		d.scheduler.Go(func() { d.Close() }) // It may have to outwait the mount.
		return context.Cause(ctx)
	}
	if tier.IsFault(err) || vfs.IsFull(err) || errors.Is(err, drive.ErrAway) || resuming && err != nil {
		d.log.Error("the shared directory does not work yet", "dir", d.Dir, "error", err)
	} else if err != nil {
		return errors.Join(err, d.Close())
	}
	return nil
}

// Prepare implements tier.Preparer. After the mount has been away, it locks the directory again and starts a census.
func (d *directory) Prepare(ctx context.Context, progress func()) error {
	return d.inTurn(ctx, progress, d.sync)
}

// Find implements tier.Tier.
func (d *directory) Find(ctx context.Context, q tier.Query) ([]bool, error) {
	return d.drive.Find(ctx, q)
}

// Read tries twice, since NFS fails the readers of a file that a racing writer has replaced.
func (d *directory) Read(ctx context.Context, part proto.Part, plainBytes int64, into tier.Memory) (proto.Form, error) {
	form, err := d.drive.Read(ctx, part, plainBytes, into)
	if errors.Is(err, unix.ESTALE) {
		form, err = d.drive.Read(ctx, part, plainBytes, into)
	}
	// Write leaves a file that is there, and hits keep it from eviction, so one that cannot be read has to go. One that needs another key, Write replaces.
	if errors.Is(err, proto.ErrCorrupt) && !seal.NeedsKey(err) || errors.Is(err, format.ErrExpired) || errors.Is(err, unix.EIO) && d.isThere(part) {
		d.Discard(ctx, part)
	}
	return form, err
}

// Discard implements tier.Discarder.
func (d *directory) Discard(_ context.Context, part proto.Part) {
	if d.drive.CheckClaim() == nil {
		_ = d.FS.Remove(d.drive.Path(part)) // Failing that, the next reader tries. The next census finds the space.
	}
}

// isThere tells one file's failure from the mount's.
func (d *directory) isThere(part proto.Part) bool {
	_, err := d.drive.Stat(part)
	return err == nil
}

// Write leaves a file that another host has written already. Its length says nothing: two hosts' KV seldom shrinks alike.
func (d *directory) Write(ctx context.Context, header format.Header, from tier.Memory) error {
	if err := context.Cause(ctx); err != nil {
		return err
	}
	if d.drive.Serves(header.Part, header.PlainBytes) {
		if err := d.drive.CheckClaim(); tier.IsOutage(err) {
			return err
		}
		_ = d.FS.Touch(d.drive.Path(header.Part)) // It only delays the file's eviction.
		return nil
	}
	bytes := format.DiskBytes(format.FileBytes(header.Form, header.PlainBytes))
	if _, capacity, _ := d.Usage(); bytes*int64(header.Part.Shelf.Ranks) > capacity {
		return fmt.Errorf("%w: one chunk takes %d bytes, more than the capacity of %d", proto.ErrDropped, bytes*int64(header.Part.Shelf.Ranks), capacity)
	}
	return d.within(ctx, bytes, from.Progress, func() error { return d.drive.Write(ctx, header, from) })
}

// within gets room for a file, and has write write it.
func (d *directory) within(ctx context.Context, bytes int64, progress func(), write func() error) error {
	share := min(bytes, d.CapacityBytes/4)
	if err := d.beginWrite(ctx, share); err != nil {
		return err
	}
	defer d.endWrite(share)
	b, err := d.reserve(ctx, bytes, progress)
	if err != nil {
		return err
	}
	err = write()
	d.mu.Lock()
	defer d.mu.Unlock()
	// Even a write that failed may have made its file. The next census tells.
	if b.own.landed += bytes; err != nil {
		b.credit = 0
	}
	return err
}

// Close leaves the account for the others to read, unless this owner is the last.
func (d *directory) Close() (err error) {
	d.closing.Do(func() {
		d.mu.Lock()
		d.end()
		d.mu.Unlock()
		_ = d.background.Wait(context.Background(), d.scheduler) // That context never ends.
		if !d.staying.Load() {
			err = d.inTurn(context.Background(), func() {}, d.leave)
		}
		err = errors.Join(err, d.drive.Close())
	})
	return err
}

// inTurn runs work with the turn's token.
func (d *directory) inTurn(ctx context.Context, progress func(), work func() error) error {
	if err := d.await(ctx, d.turn, progress); err != nil {
		return err
	}
	defer func() { d.turn <- struct{}{} }()
	return work()
}

// await receives from ready. Meanwhile it passes the progress of others on, so that the caller does not count as stuck.
func (d *directory) await(ctx context.Context, ready <-chan struct{}, progress func()) error {
	for steps := d.steps.Load(); !sched.AwaitFor(ctx, d.scheduler, ready, d.Beat/8); {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		} else if now := d.steps.Load(); now != steps {
			steps = now
			progress()
		}
	}
	return nil
}

// spawn runs work in the background, unless the directory is closing. The mutex is held.
func (d *directory) spawn(work func()) (started bool) {
	if started = d.life.Err() == nil; started {
		d.background.Go(d.scheduler, work)
	}
	return started
}
