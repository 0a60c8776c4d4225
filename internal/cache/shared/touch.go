package shared

import (
	"slices"
	"sync"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

const (
	// maxTouches bounds the chunks that are marked as used in one beat, and those that wait for it.
	maxTouches  = 1 << 17
	maxTouchers = 8
)

// touches are the hits that other hosts are yet to hear of. They hear through the files' times.
type touches struct {
	mu sync.Mutex
	// recent has the chunks that have been queued in this beat.
	recent  map[proto.Part]bool
	queue   [][]proto.Part
	queued  int
	workers int
}

// Touch implements tier.Toucher.
func (d *directory) Touch(shelf proto.Shelf, keys []proto.Key) {
	if !d.touches.add(shelf, keys) {
		return
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.spawn(func() {
		for parts := d.touches.next(); parts != nil; parts = d.touches.next() {
			claimed := d.drive.CheckClaim() == nil
			// Backwards, so that a chunk is younger than those that follow it, and outlasts them.
			for _, part := range slices.Backward(parts) {
				if d.life.Err() == nil && claimed {
					_ = d.FS.Touch(d.drive.Path(part)) // The directory need not have what a hit found elsewhere.
				}
			}
		}
	})
}

// add reports whether the caller is to start a worker.
func (t *touches) add(shelf proto.Shelf, keys []proto.Key) (hire bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.recent == nil {
		t.recent = map[proto.Part]bool{}
	}
	var parts []proto.Part
	for _, key := range keys {
		if part := (proto.Part{Shelf: shelf, Key: key}); !t.recent[part] && max(len(t.recent), t.queued) < maxTouches {
			t.recent[part] = true
			t.queued++
			parts = append(parts, part)
		}
	}
	if parts == nil {
		return false
	}
	t.queue = append(t.queue, parts)
	if hire = t.workers < maxTouchers; hire {
		t.workers++
	}
	return hire
}

// next returns one lookup's chunks, or nil, which dismisses the worker.
func (t *touches) next() (parts []proto.Part) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if len(t.queue) == 0 {
		t.workers--
		return nil
	}
	parts, t.queue = t.queue[0], t.queue[1:]
	t.queued -= len(parts)
	return parts
}

func (t *touches) forget() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.recent = nil
}
