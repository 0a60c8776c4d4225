package ucp

// UCX reads and writes only the fields that a mask names, so each struct ends
// with the last one in use here. A test checks this file against UCX's headers.

const (
	paramFeatures      = 1 << 0
	paramRequestInit   = 1 << 2
	paramWorkersShared = 1 << 5
	featureRMA         = 1 << 1
	featureWakeup      = 1 << 4
	featureMessages    = 1 << 6
)

type contextParams struct {
	fieldMask, features uint64
	_                   uintptr
	requestInit         uintptr
	_                   [2]uint64
	mtWorkersShared     int32
}

const (
	attrRequestSize = 1 << 0
	attrMemoryTypes = 1 << 2
)

type contextAttr struct {
	fieldMask   uint64
	requestSize uintptr
	_           uint64
	memoryTypes uint64
}

// A MemoryType is a ucs_memory_type_t.
type MemoryType uint32

// The memory types.
const (
	Host MemoryType = iota
	CUDA
	CUDAManaged
)

const (
	mapAddress    = 1 << 0
	mapLength     = 1 << 1
	mapMemoryType = 1 << 4
)

type mapParams struct {
	fieldMask       uint64
	address, length uintptr
	_               [2]uint32
	memoryType      MemoryType
}

const (
	workerThreadMode  = 1 << 0
	workerFlags       = 1 << 5
	threadSerialized  = 1
	ignoreRequestLeak = 1 << 0
)

type workerParams struct {
	fieldMask  uint64
	threadMode uint32
	_          [19]uint64
	flags      uint64
}

const (
	endpointAddress    = 1 << 0
	endpointErrMode    = 1 << 1
	endpointErrHandler = 1 << 2
	errModePeer        = 1
	closeForce         = 1 << 0
)

type endpointParams struct {
	fieldMask  uint64
	address    *byte
	errMode    uint32
	errHandler struct{ callback, argument uintptr }
}

const (
	opFlags      = 1 << 4
	opMemoryType = 1 << 6
	opMemh       = 1 << 8
)

type requestParams struct {
	opAttrMask, flags uint32
	_                 [5]uintptr
	memoryType        MemoryType
	_                 uintptr
	memh              uintptr
}

const (
	handlerID       = 1 << 0
	handlerFlags    = 1 << 1
	handlerCallback = 1 << 2
	handlerArgument = 1 << 3
	wholeMessage    = 1 << 0
	sendReply       = 1 << 0
	sendEager       = 1 << 1
)

type handlerParams struct {
	fieldMask uint64
	id, flags uint32
	cb, arg   uintptr
}

const (
	receivedReplyEndpoint = 1 << 0
	receivedRendezvous    = 1 << 17
)

type receiveParams struct {
	recvAttr uint64
	replyEp  uintptr
}
