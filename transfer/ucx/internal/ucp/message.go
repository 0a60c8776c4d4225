package ucp

import (
	"sync"
	"unsafe"

	"github.com/ebitengine/purego"
)

var (
	ucpWorkerSetAMRecvHandler = bind("ucp_worker_set_am_recv_handler")
	ucpAMSend                 = bind("ucp_am_send_nbx")
)

// A Sender is where a message came from. It is valid only while that is handled.
type Sender uintptr

// A Handler is called inside Progress. The message is UCX's again afterwards.
type Handler func(message []byte, from Sender)

// handlers finds a worker's Handler by its handle.
var handlers sync.Map

var onMessage = sync.OnceValue(func() uintptr {
	return purego.NewCallback(func(worker, _, _ uintptr, data unsafe.Pointer, size uintptr, params *receiveParams) uintptr {
		if handle, ok := handlers.Load(worker); ok && params.recvAttr&receivedRendezvous == 0 {
			var from Sender
			if params.recvAttr&receivedReplyEndpoint != 0 {
				from = Sender(params.replyEp)
			}
			handle.(Handler)(unsafe.Slice((*byte)(data), size), from)
		}
		return 0
	})
})

// Handle sets what takes the worker's active messages.
func (w *Worker) Handle(handle Handler) error {
	handlers.Store(w.handle, handle)
	params := &handlerParams{fieldMask: handlerID | handlerFlags | handlerCallback | handlerArgument, flags: wholeMessage, cb: onMessage(), arg: w.handle}
	return ucpWorkerSetAMRecvHandler.try(w.handle, uintptr(unsafe.Pointer(params)))
}

// Send sends a message that can be answered. The caller keeps it, unchanged, until the request is done or the worker is closed.
func (e *Endpoint) Send(message []byte) (Request, error) {
	return send(e.handle, message, sendEager|sendReply)
}

// Answer is Endpoint.Send in the other direction.
func (s Sender) Answer(message []byte) (Request, error) { return send(uintptr(s), message, sendEager) }

func send(endpoint uintptr, message []byte, flags uint32) (Request, error) {
	params := &requestParams{opAttrMask: opFlags | opMemoryType, flags: flags, memoryType: Host}
	return ucpAMSend.start(endpoint, 0, 0, 0, uintptr(unsafe.Pointer(&message[0])), uintptr(len(message)), uintptr(unsafe.Pointer(params)))
}
