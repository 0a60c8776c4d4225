package socket

import (
	"net"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

const (
	// maxBacklogBytes is how much a peer may leave unread before its connection is closed.
	maxBacklogBytes = 256 << 20
	maxSpareBytes   = 1 << 20
)

// An Outbox sends frames in order and never blocks its callers. When sending fails
// it closes the connection, which the connection's reader then reports.
type Outbox struct {
	conn  *net.UnixConn
	raw   syscall.RawConn
	epoch uint64

	mu      sync.Mutex
	backlog []byte
	// writing is set while a goroutine works the backlog off.
	writing bool
}

// NewOutbox returns an outbox whose frames carry epoch.
func NewOutbox(conn *net.UnixConn, epoch uint64) *Outbox {
	raw, _ := conn.SyscallConn() // Fails only for a nil connection.
	return &Outbox{conn: conn, raw: raw, epoch: epoch}
}

// Send sends a frame from the calling goroutine if the socket has room, which saves waking another.
func (o *Outbox) Send(call uint64, m Message) { o.add(call, m, true) }

// Queue leaves the sending to another goroutine, for callers that hold a lock. Frames queued together are sent together.
func (o *Outbox) Queue(call uint64, m Message) { o.add(call, m, false) }

// BacklogBytes returns how much waits to be sent.
func (o *Outbox) BacklogBytes() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.backlog)
}

func (o *Outbox) add(call uint64, m Message, now bool) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if len(o.backlog) > maxBacklogBytes {
		o.backlog = nil
		o.conn.Close()
		return
	}
	o.backlog = Append(o.backlog, Frame{o.epoch, call, m})
	if o.writing {
		return
	}
	if now {
		sent := 0
		_ = o.raw.Write(func(fd uintptr) bool { // Whatever is not sent here, drain sends or fails on.
			sent, _ = unix.SendmsgN(int(fd), o.backlog, nil, nil, unix.MSG_NOSIGNAL)
			return true
		})
		o.backlog = o.backlog[:copy(o.backlog, o.backlog[max(sent, 0):])]
	}
	if len(o.backlog) > 0 {
		o.writing = true
		go o.drain()
	}
}

func (o *Outbox) drain() {
	var spare []byte
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.backlog) > 0 {
		batch := o.backlog
		o.backlog = spare[:0]
		o.mu.Unlock()
		if _, err := o.conn.Write(batch); err != nil {
			o.conn.Close()
		}
		o.mu.Lock()
		spare = batch
	}
	// One burst must not leave its buffer with the connection for good.
	if o.backlog = spare[:0]; cap(spare) > maxSpareBytes {
		o.backlog = nil
	}
	o.writing = false
}
