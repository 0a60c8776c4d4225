package drive

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/cache/sched"
	"github.com/telpher-io/telpher/internal/cache/vfs"
)

const (
	holderFormat = "%016x %016x\n"
	// A holder that has missed silentBeats is taken for dead.
	silentBeats = 4
	// looksPerBeat is how often a newcomer looks for a sign of life.
	looksPerBeat = 4
)

// A holder does a lock's job where that does not reach other hosts. The owner of the directory keeps
// rewriting a file with its token and a count, and a newcomer watches the file before it takes it over.
type holder struct {
	system    vfs.FS
	scheduler sched.Scheduler
	path      string
	beat      time.Duration
	token     uint64
	// mayMake reports whether the path still leads to the folder that was claimed.
	mayMake func() bool

	mu sync.Mutex
	// stop ends the rewriting, and is nil while there is none.
	stop      context.CancelFunc
	beating   sched.Group
	count     atomic.Uint64
	displaced atomic.Bool
}

// HolderPath returns where the file lies that stands in for a lock on a network file system.
func (f Folder) HolderPath() string { return f.root + "/holder" }

func (h *holder) write(flags int) error {
	return vfs.WriteFile(h.system, h.path, flags, fmt.Appendf(nil, holderFormat, h.token, h.count.Add(1)))
}

func (h *holder) read() (text string, own bool, err error) {
	b, err := vfs.ReadFile(h.system, h.path, proto.PageBytes)
	return string(b), bytes.HasPrefix(b, fmt.Appendf(nil, "%016x ", h.token)), err
}

// take returns ErrInUse if another holder lives.
func (h *holder) take(ctx context.Context, progress func()) error {
	// Making the file comes first, since NFS may remember that it was missing.
	err := h.write(unix.O_CREAT | unix.O_EXCL)
	if errors.Is(err, fs.ErrExist) {
		if err = h.outwait(ctx, progress); err == nil || vfs.IsGone(err) {
			err = h.write(unix.O_CREAT | unix.O_TRUNC)
		}
	}
	if err != nil && !vfs.IsFull(err) {
		return err
	}
	life, stop := context.WithCancel(context.Background())
	h.mu.Lock()
	defer h.mu.Unlock()
	h.stop = stop
	h.displaced.Store(false)
	h.beating.Go(h.scheduler, func() { h.keep(life) })
	return nil
}

func (h *holder) outwait(ctx context.Context, progress func()) error {
	first, own, err := h.read()
	for look := 0; look < silentBeats*looksPerBeat && err == nil && !own; look++ {
		progress()
		if err := sched.Sleep(ctx, h.scheduler, h.beat/looksPerBeat); err != nil {
			return err
		}
		var text string
		if text, _, err = h.read(); err == nil && text != first {
			return ErrInUse
		}
	}
	return err
}

// keep leaves errors alone: those of the file system show in the directory's use.
func (h *holder) keep(life context.Context) {
	for written := h.scheduler.Now(); sched.Sleep(life, h.scheduler, h.beat) == nil; {
		text, own, err := h.read()
		// After a long silence, another may have had the directory and left it again.
		mayBeOwn := own || text == "" && h.scheduler.Now().Sub(written) < silentBeats*h.beat
		switch {
		case life.Err() != nil || err != nil && !vfs.IsGone(err):
		case !mayBeOwn:
			h.displaced.Store(true)
			return
		case own && h.write(0) == nil, !own && h.mayMake() && h.write(unix.O_CREAT) == nil:
			written = h.scheduler.Now()
		}
	}
}

// lost returns an error once another has taken the directory over, as it may while this process is stopped.
func (h *holder) lost() error {
	if h.displaced.Load() {
		return fmt.Errorf("it may have been %w", ErrInUse)
	}
	return nil
}

// pause stops the signs of life, and reports whether there were any.
func (h *holder) pause() (was bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if was = h.stop != nil; was {
		h.stop()
		h.stop = nil
	}
	return was
}

// leave spares the next owner its wait.
func (h *holder) leave() {
	if !h.pause() {
		return
	}
	_ = h.beating.Wait(context.Background(), h.scheduler) // That context never ends.
	if _, own, _ := h.read(); own {
		_ = h.system.Remove(h.path)
	}
}
