package owner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/format"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// maxFailures is how many failures in a row take a directory down.
	maxFailures = 8
	// adoptBatch is how many files enter the index under one hold of the mutex.
	adoptBatch = 1 << 9
)

type dirState int

const (
	scanning dirState = iota
	up
	down
)

// A dir is one directory, usually on a drive of its own. When it fails, its
// chunks leave the index; when it works again, it is scanned as on opening.
type dir struct {
	*drive.Drive
	lane
	number uint8
	// token names it in an Erasure.
	token uint64
	state dirState
	// term lasts from the start of a scan until the next failure. I/O from an earlier term adds nothing to the index.
	term    context.Context
	endTerm context.CancelCauseFunc
	failure error
	// failures counts failed operations since the last good one.
	failures int
	// taken has the chunks whose files have left the index during this scan, which may still list them.
	taken map[proto.Part]bool
	// measured is set once the first scan has ended, well or badly.
	measured bool

	// usedBytes counts indexed files, files being removed, and reservedBytes for running writes.
	usedBytes, reservedBytes int64
	// leavingBytes is the space of the files that are being removed.
	leavingBytes int64
	// admittedBytes adds up the room that writes were ever given, and landedBytes that of those which have ended.
	admittedBytes int64
	landedBytes   atomic.Int64
	// assumedBytes stands in for usedBytes against the cap, while the files are not all indexed.
	assumedBytes int64
	// full is set while new files would cut into the floor of free space.
	full bool
	// refusesUntil lies ahead for a while after a write has found no space.
	refusesUntil time.Time
}

// openDirs prepares the directories and starts their scans, without the mutex.
func (o *Owner) openDirs(ctx context.Context) error {
	options := drive.Options{System: o.config.System, Threads: o.config.Threads, DirectIO: o.config.DirectIO, Log: o.config.Log}
	for i, path := range o.config.Dirs {
		options.Note = drive.Note{Token: rand.Uint64() | 1, Socket: o.config.Socket}
		d := &dir{Drive: drive.New(path, options), lane: lane{name: "directory " + path}, number: uint8(i), token: options.Note.Token, taken: map[proto.Part]bool{}}
		d.term, d.endTerm = context.WithCancelCause(o.life)
		o.dirs = append(o.dirs, d)
	}
	failures := make([]error, len(o.dirs))
	var halves int64
	counted := map[uint64]bool{}
	for i, d := range o.dirs {
		space, err := o.prepare(ctx, d)
		if err != nil {
			failures[i] = fmt.Errorf("directory %s: %w", d.Dir(), err)
			// A broken drive among good ones must not keep the cache from starting. A mistake must.
			if !drive.IsFault(err) || ctx.Err() != nil {
				return failures[i]
			}
		}
		if err == nil && !counted[d.FileSystem()] {
			counted[d.FileSystem()] = true
			halves += space.TotalBytes / 2
		}
	}
	if len(o.dirs) > 0 && !slices.Contains(failures, nil) {
		return errors.Join(failures...)
	}
	if o.config.CapacityBytes == 0 && len(o.dirs) > 0 {
		o.config.CapacityBytes = max(halves, minCapacityBytes)
	}

	o.mu.Lock()
	defer o.mu.Unlock()
	o.writer.bytesPerDay = float64(o.config.WriteBytesPerDay)
	if o.unscanned = len(o.dirs); o.unscanned == 0 {
		close(o.indexed)
	}
	for i, d := range o.dirs {
		d.assumedBytes = o.config.CapacityBytes / int64(len(o.dirs))
		if failures[i] != nil {
			o.takeDown(d, failures[i])
		}
		o.spawn(func() { o.tend(d) })
	}
	return nil
}

// prepare is Drive.Prepare with a deadline, since a dead mount never answers.
func (o *Owner) prepare(ctx context.Context, d *dir) (drive.Space, error) {
	type result struct {
		space drive.Space
		err   error
	}
	done := make(chan result, 1)
	go func() {
		var r result
		if r.err = d.Prepare(); r.err == nil {
			r.space, r.err = d.Space()
		}
		done <- r
	}()
	select {
	case r := <-done:
		return r.space, r.err
	case <-time.After(o.config.Stall):
		return drive.Space{}, o.stuckError()
	case <-ctx.Done():
		return drive.Space{}, context.Cause(ctx)
	}
}

// tend looks after one directory for as long as the owner lives, without the mutex.
func (o *Owner) tend(d *dir) {
	ticker := time.NewTicker(o.config.retryPause())
	defer ticker.Stop()
	for {
		o.mu.Lock()
		state, clogged := d.state, o.clogged(&d.lane)
		o.mu.Unlock()
		switch {
		case state == up:
			o.trim(d)
		case state == scanning || !clogged && o.revive(d):
			o.scan(d)
			continue
		}
		select {
		case <-ticker.C:
		case <-o.life.Done():
			if o.config.Socket != "" && state != down {
				_ = d.RemoveNote() // Failing that, the next owner does.
			}
			return
		}
	}
}

// revive starts a new term if a directory that is down works again. It takes the mutex itself.
func (o *Owner) revive(d *dir) bool {
	if o.life.Err() != nil || d.Prepare() != nil {
		return false
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	d.state, d.failures, d.taken = scanning, 0, map[proto.Part]bool{}
	d.term, d.endTerm = context.WithCancelCause(o.life)
	o.config.Log.Info("directory works again", "dir", d.Dir())
	return true
}

// scan indexes a directory's files, the oldest first. It takes the mutex itself.
func (o *Owner) scan(d *dir) {
	term := d.term
	watch := o.watch(term, d, 0, func(cause error) { o.takeDown(d, cause) })
	watch.progress()
	files, err := d.Scan(watch.ctx, watch.progress)
	watch.progress()
	slices.SortFunc(files, func(a, b drive.Stored) int { return cmp.Compare(a.Modified, b.Modified) })
	var s shelf
	for batch := range slices.Chunk(files, adoptBatch) {
		var copies []drive.Stored
		o.mu.Lock()
		for i := 0; i < len(batch) && term.Err() == nil; i++ {
			if s.Shelf != batch[i].Part.Shelf {
				s = o.index.shelf(batch[i].Part.Shelf)
			}
			if !o.adopt(d, &s, batch[i]) {
				copies = append(copies, batch[i])
			}
		}
		o.mu.Unlock()
		for _, file := range copies {
			watch.progress()
			_ = d.Remove(file.Part, format.DiskBytes(file.Bytes)) // Sweep tries again.
		}
		watch.progress()
	}

	o.mu.Lock()
	defer o.unlock()
	watch.finish()
	if err = cmp.Or(err, context.Cause(term)); err != nil {
		o.takeDown(d, err)
		return
	}
	d.state, d.assumedBytes, d.taken = up, 0, nil
	o.markMeasured(d)
	o.config.Log.Info("directory is indexed", "dir", d.Dir(), "files", len(files), "bytes", d.usedBytes)
}

func (o *Owner) markMeasured(d *dir) {
	if d.measured {
		return
	}
	d.measured = true
	if o.unscanned--; o.unscanned == 0 {
		close(o.indexed)
	}
}

// trim restores the cap and the floor, which a smaller setting or another program
// may have broken, and retries failed removals. It takes the mutex itself.
func (o *Owner) trim(d *dir) {
	term := d.term
	watch := o.watch(term, d, 0, func(error) {})
	// A lock does not reach across hosts, so another may have begun to share the directory.
	watch.progress()
	err := cmp.Or(d.CheckUnshared(), d.Sweep(watch.progress))
	for more := true; more && err == nil; {
		watch.progress()
		var space spaceReading
		if space, err = d.readSpace(); err != nil {
			break
		}
		var removals []removal
		o.mu.Lock()
		if term.Err() == nil && o.unscanned == 0 && d.writings == 0 {
			removals, _ = o.chooseVictims(d, space, 0, nil) // Evicting less than is asked is all that can be done.
		}
		o.unlock()
		more, err = len(removals) == maxVictims, o.removeFiles(removals, watch.progress, nil)
	}
	o.mu.Lock()
	defer o.unlock()
	if watch.finish() && err != nil {
		o.judge(term, d, err)
	}
}

// judge counts the result of an operation towards a directory's health.
func (o *Owner) judge(term context.Context, d *dir, err error) {
	switch {
	case term.Err() != nil || isShortage(err) || drive.IsFull(err):
	case err == nil:
		d.failures = 0
	default:
		// A folder that has gone comes back only with a new term, however well the others work.
		if d.failures++; d.failures >= maxFailures || o.clogged(&d.lane) || errors.Is(err, unix.ENOENT) || errors.Is(err, drive.ErrShared) {
			o.takeDown(d, err)
		}
	}
}

// takeDown turns a directory's chunks into misses.
func (o *Owner) takeDown(d *dir, cause error) {
	if d.state == down {
		return
	}
	d.state, d.failure = down, fmt.Errorf("%w: directory %s is down: %w", proto.ErrUnavailable, d.Dir(), cause)
	d.endTerm(d.failure)
	if o.life.Err() != nil {
		return
	}
	o.config.Log.Error("directory is down, and its chunks are misses until it works again", "dir", d.Dir(), "error", cause)
	d.assumedBytes = max(d.assumedBytes, d.usedBytes+d.OverheadBytes())
	// A running write can still make its file after the next scan, so it counts until it returns.
	d.usedBytes = d.reservedBytes
	for e := range o.index.all {
		if e.onDisk != 0 && e.dir == d.number {
			e.onDisk, e.diskPages = 0, 0
			o.settle(e)
		}
	}
	o.markMeasured(d)
	o.removed.Broadcast()
}

func (o *Owner) anyScanning() bool {
	return o.life.Err() == nil && slices.ContainsFunc(o.dirs, func(d *dir) bool { return d.state == scanning })
}

// anyWritable reports whether some directory takes writes, now or after its scan.
func (o *Owner) anyWritable() bool {
	return slices.ContainsFunc(o.dirs, func(d *dir) bool { return d.state != down })
}
