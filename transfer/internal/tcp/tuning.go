package tcp

import (
	"runtime"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/memory"
)

type tuning struct {
	// A request that has the link to itself is cut into at most spread frames, unless that makes them too large.
	spread                         int
	minStripeBytes, maxStripeBytes int64
	// windowBytes bounds a stream's unanswered frames.
	windowBytes int64
	maxRequests int
	// patience is how long a frame may hold memory while it waits for the peer.
	// While stages are scarce, one that holds a stage gets only scarcePatience, so slow peers leave the others half of them.
	patience, scarcePatience time.Duration
	// orphanTime is how long the frames of a failed write may stay unanswered.
	orphanTime time.Duration
	// A stream closes after between one and two idleTimes without a frame.
	idleTime time.Duration
	// A reader spins, then naps on its thread, then parks. So many in a process may spin, and spin or nap.
	// The spin outlasts a frame under TLS, so a stream that ends early is awake for the next request.
	spin, nap         time.Duration
	spinners, nappers int32
	// lockSpin is how long a link's lock is tried before sleeping on it.
	lockSpin time.Duration
}

func defaultTuning() tuning {
	cores := runtime.GOMAXPROCS(0)
	t := tuning{
		// Each frame keeps a core busy on either side, and both sides may be one machine.
		spread:         max(cores/3, 2),
		minStripeBytes: 128 << 10,
		maxStripeBytes: maxFrameBytes,
		windowBytes:    4 << 20,
		maxRequests:    1 << 20,
		patience:       20 * time.Millisecond,
		scarcePatience: time.Millisecond,
		orphanTime:     30 * time.Second,
		idleTime:       15 * time.Second,
		spin:           500 * time.Microsecond,
		nap:            2 * time.Millisecond,
	}
	if cores >= 4 {
		t.spinners, t.nappers = int32(cores/2-1), int32(cores*3/4)
		t.lockSpin = 50 * time.Microsecond
	}
	return t
}

// deadline returns when a frame has to let go of its memory, and of its stage if it has one.
func (t *tuning) deadline(stage *memory.Stage) time.Time {
	if stage != nil && stage.Scarce() {
		return time.Now().Add(t.scarcePatience)
	}
	return time.Now().Add(t.patience)
}

// stripe returns the size of a request's frames: even, and no smaller than it takes to spread the whole backlog.
func (t *tuning) stripe(size, backlog int64, streams int) int64 {
	const page = 4 << 10
	share := max(backlog/int64(min(streams, t.spread)), 1)
	frames := max(min((size+share/2)/share, size/t.minStripeBytes), 1)
	return min((size+frames*page-1)/(frames*page)*page, t.maxStripeBytes)
}
