package tcp

import (
	"slices"
	"time"

	"github.com/telpher-io/telpher/internal/sys/fdlimit"
	"github.com/telpher-io/telpher/transfer/internal/fault"
)

// choose returns the lightest open stream of those at from to to, or nil, and starts to open another if that would help.
// Frames go to open streams only, so a stream that is slow to open, or fails to, holds none up.
func (l *link) choose(from, to int) *initiatorStream {
	lightest, opening := survey(l.streams[from:to])
	if lightest == nil && l.narrow {
		lightest, opening = survey(l.streams)
	}
	if !opening && (lightest == nil || lightest.load > 0 && !l.narrow) {
		if vacant := slices.Index(l.streams[from:to], nil); vacant >= 0 {
			l.addStream(from + vacant)
		}
	}
	return lightest
}

func survey(streams []*initiatorStream) (lightest *initiatorStream, opening bool) {
	for _, n := range streams {
		switch {
		case n == nil:
		case !n.open:
			opening = true
		case lightest == nil || n.load < lightest.load:
			lightest = n
		}
	}
	return lightest, opening
}

func (l *link) hasStreams() bool {
	return slices.ContainsFunc(l.streams, func(n *initiatorStream) bool { return n != nil })
}

func (l *link) addStream(index int) {
	n := &initiatorStream{link: l, index: index, extra: l.hasStreams(), used: true}
	l.streams[index] = n
	l.transport.readers.Go(n.run)
	if l.sweeper == nil {
		l.sweeper = time.AfterFunc(l.transport.idleTime, l.sweep)
	}
}

// doWithout gives up a stream that did not open. Requests fail only if there is no other.
func (l *link) doWithout(n *initiatorStream, why error) {
	if l.life.Err() != nil {
		l.breakOff(why)
		return
	}
	l.transport.env.Log.Debug("a stream did not open", "error", why)
	l.mu.Lock()
	l.streams[n.index], l.narrow = nil, true
	if !l.hasStreams() {
		l.failQueued(why)
	}
	l.unlock(nil)
}

// sweep closes the streams that have been idle since the last sweep, which frees their buffers and descriptors at both ends.
func (l *link) sweep() {
	l.mu.Lock()
	var idle []*initiatorStream
	for i, n := range l.streams {
		switch {
		case n == nil || !n.open || n.load > 0 || n.writing:
		case n.used:
			n.used = false
		default:
			l.streams[i], idle = nil, append(idle, n)
			n.swept.Store(true)
		}
	}
	if l.narrow, l.sweeper = false, nil; l.broken == nil && l.hasStreams() {
		l.sweeper = time.AfterFunc(l.transport.idleTime, l.sweep)
	}
	l.unlock(nil)
	for _, n := range idle {
		n.close()
	}
}

// connect opens the stream.
func (n *initiatorStream) connect() error {
	l := n.link
	if n.extra {
		if err := fdlimit.Spare(); err != nil {
			return fault.Errorf(fault.ErrLimit, "open a stream: %v", err)
		}
	}
	stream, err := l.peer.OpenStream(l.life)
	if err != nil {
		return err
	}
	if n.wire, err = l.transport.newWire(l.life, stream); err != nil {
		stream.Close()
	}
	return err
}
