package ucx

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"unsafe"

	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
	"github.com/telpher-io/telpher/transfer/ucx/internal/ucp"
)

// UCX cannot cancel a put or get, and over TCP it checks no key and goes on receiving on a closed
// endpoint. Only destroying a worker stops its operations. So each link has a session: one worker
// at each end, which serve nobody else and are replaced whenever something has to be stopped.
//
// The ends agree on sessions over the control connection. A question is one of these bytes and then session ids.
const (
	// askOpen has the target destroy the link's last worker, and those of any further ids,
	// and answer with a new one's address.
	askOpen byte = iota
	// askReady tells the target that the workers are connected, before the first operation. It answers with a byte if it takes packs.
	askReady
	// askInUse has the initiator answer with one byte if it has not given the session up, and otherwise with none.
	askInUse
	// askStop has the target destroy the workers of these ids.
	askStop
)

// maxAbandoned is how many sessions with operations under way a node remembers having given up.
const maxAbandoned = 256

// A node is one agent's transport.
type node struct {
	env     transport.Env
	context *ucp.Context
	*target
	// packedBytes is fixed but for tests.
	packedBytes int64

	mu        sync.Mutex
	inUse     map[uint64]bool
	abandoned []uint64
}

func newNode(env transport.Env, context *ucp.Context) *node {
	n := &node{env: env, context: context, packedBytes: maxPackedBytes, inUse: map[uint64]bool{}}
	n.target = newTarget(n)
	return n
}

func (n *node) Name() string { return transport.UCX }

func (n *node) Close() error {
	err := n.close()
	n.context.Close()
	return err
}

func (n *node) ask(ctx context.Context, peer transport.Peer, kind byte, ids ...uint64) ([]byte, error) {
	question := []byte{kind}
	for _, id := range ids {
		question = binary.LittleEndian.AppendUint64(question, id)
	}
	return n.env.Ask(ctx, peer, transport.UCX, question)
}

func (n *node) Answer(ctx context.Context, peer transport.Peer, question []byte) ([]byte, error) {
	if len(question) < 9 || len(question)%8 != 1 {
		return nil, fault.Invalidf("a UCX question of %d bytes", len(question))
	}
	var ids []uint64
	for id := range slices.Chunk(question[1:], 8) {
		ids = append(ids, binary.LittleEndian.Uint64(id))
	}
	switch question[0] {
	case askOpen:
		return n.serve(peer, ids[0], ids[1:])
	case askReady:
		return []byte{1}, n.ready(ctx, peer, ids[0])
	case askStop:
		n.stopSessions(ids)
		return nil, nil
	case askInUse:
		n.mu.Lock()
		defer n.mu.Unlock()
		if n.inUse[ids[0]] {
			return []byte{1}, nil
		}
		return nil, nil
	}
	return nil, fault.Invalidf("a UCX question of kind %d", question[0])
}

// beginSession returns a new id, and then those of abandoned sessions. What is left of one of
// them could otherwise overwrite newer bytes, at a target that has not yet missed its connection.
func (n *node) beginSession() []uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	id := rand.Uint64()
	n.inUse[id] = true
	return append([]uint64{id}, n.abandoned...)
}

// Fence implements transport.Fencer. In a session that has not been given up, a request ends only after its operations.
func (n *node) Fence(ctx context.Context, peer transport.Peer) error {
	n.mu.Lock()
	abandoned := slices.Clone(n.abandoned)
	n.mu.Unlock()
	if len(abandoned) == 0 {
		return nil
	}
	// A peer that does not know the transport, or the question, cannot be asked for more.
	if _, err := n.ask(ctx, peer, askStop, abandoned...); !errors.Is(err, fault.ErrNoPath) && !errors.Is(err, fault.ErrInvalid) {
		return err
	}
	return nil
}

func (n *node) endSession(id uint64, abandoned bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	delete(n.inUse, id)
	if abandoned {
		n.abandoned = append(n.abandoned[max(0, len(n.abandoned)+1-maxAbandoned):], id)
	}
}

var errNoCUDA = fault.Errorf(fault.ErrNoPath, "this UCX has no CUDA support, or found no GPU")

// locate says where and what an area is to UCX, or why UCX cannot use it.
func (n *node) locate(a *memory.Area) (uintptr, ucp.MemoryType, error) {
	switch {
	case a.Kind == memory.File:
		return 0, 0, fault.Errorf(fault.ErrNoPath, "UCX cannot reach a file")
	case a.Bytes != nil || a.Size == 0:
		return uintptr(unsafe.Pointer(unsafe.SliceData(a.Bytes))), ucp.Host, nil
	case !(*gpu.Device)(a.Memory.Device()).Can().CUDAInterop:
		return 0, 0, fault.Errorf(fault.ErrNoPath, "UCX cannot reach OpenCL memory, which has no address")
	}
	kind := ucp.CUDA
	if a.Kind == memory.Managed {
		kind = ucp.CUDAManaged
	}
	if !n.context.Knows(kind) {
		return 0, 0, errNoCUDA
	}
	return a.Memory.Address(), kind, nil
}

func (n *node) register(a *memory.Area) (*ucp.Memory, error) {
	address, kind, err := n.locate(a)
	if err != nil {
		return nil, err
	}
	m, err := n.context.Map(address, a.Size, kind)
	if err != nil {
		return nil, fault.Errorf(fault.ErrNoPath, "UCX cannot register %d bytes of %s memory: %v", a.Size, a.Kind, err)
	}
	return m, nil
}
