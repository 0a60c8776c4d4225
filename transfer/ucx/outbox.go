package ucx

import (
	"sync"

	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

type packBuffer [packBytes]byte

var packBuffers = sync.Pool{New: func() any { return new(packBuffer) }}

// An outbox has the messages that UCX still reads, oldest first.
type outbox []outgoing

type outgoing struct {
	operation ucp.Request
	buffer    *packBuffer
}

// buffer returns, if it can, one that has just been sent, and so is in the processor's cache.
func (o *outbox) buffer() *packBuffer {
	o.reap()
	return packBuffers.Get().(*packBuffer)
}

// reap takes back the buffers of messages that have been sent, or never will be. An endpoint reports its own failure.
func (o *outbox) reap() {
	for len(*o) > 0 {
		oldest := (*o)[0]
		if done, _ := oldest.operation.Done(); !done {
			return
		}
		oldest.operation.Free()
		packBuffers.Put(oldest.buffer)
		(*o)[0] = outgoing{}
		*o = (*o)[1:]
	}
}

// abandon comes before the worker closes. The buffers have to live until it has.
func (o outbox) abandon() {
	for _, unsent := range o {
		unsent.operation.Free()
	}
}
