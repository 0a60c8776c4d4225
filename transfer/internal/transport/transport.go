// Package transport is the one interface between an agent and the ways in which its bytes travel.
//
// The agent checks arguments, chooses paths, keeps deadlines, sends notifications and counts users.
// So a transport sees only ranges that the keys allow, and areas and remotes that stay valid until it calls done.
package transport

import (
	"context"
	"iter"
	"log/slog"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// The names of the transports, best first.
const (
	Process = "process"
	Shm     = "shm"
	CUDAIPC = "cuda-ipc"
	UCX     = "ucx"
	TCP     = "tcp"
)

// Env is what an agent gives its transports.
type Env struct {
	Engine *memory.Engine
	Log    *slog.Logger
	// Area finds a registered area, and returns nil if there is none. The caller still has to Enter it.
	Area func(id uint64) *memory.Area
	// Streams is how many TCP streams an endpoint may open, and GPUStreams how many for a request with a GPU's memory on either side.
	Streams, GPUStreams int
	// TrustOtherUsers lets processes of any user map what gives more than an area's bytes and access.
	TrustOtherUsers bool
	// Loopback says that the agent listens on a loopback address only. Its transports then must not listen on any other.
	Loopback bool
	// Ask calls Answer on the peer's transport of that name, over the control connection. Either side may ask.
	Ask func(ctx context.Context, peer Peer, name string, question []byte) ([]byte, error)
}

// An Answerer is a Transport whose two ends have more to agree on than tickets.
type Answerer interface {
	Answer(ctx context.Context, peer Peer, question []byte) ([]byte, error)
}

// A Transport is one agent's end of a path, both as target and as initiator. It is safe for concurrent use.
type Transport interface {
	Name() string
	// Grant opens an area to a peer that has asked. An error that wraps fault.ErrNoPath says why this path
	// cannot serve them, in words for the user, and the peer then tries the next.
	// It is not called on a Checked transport.
	Grant(ctx context.Context, peer Peer, area *memory.Area) (Grant, error)
	// Link starts this side's use of a connection. It does not wait, and takes little until the link is used.
	Link(peer Peer) Link
	// Close is called after every link is closed, and every grant withdrawn or given up.
	Close() error
}

// Checked is a Transport whose target checks every operation, and which so needs no grants.
// Its links get a nil ticket.
type Checked interface {
	ChecksEveryOperation()
}

// A Grant is one peer's way into one area.
type Grant interface {
	// Ticket goes to the peer's Link.Attach, in one control message.
	Ticket() []byte
	// Withdraw returns nil once the peer cannot touch the area any more, or an error when ctx ends.
	// confirmed says that the peer has reported its Remote closed. Otherwise its connection is lost or
	// it does not answer, and it may be dead, stopped or still copying. After an error it may be called again.
	Withdraw(ctx context.Context, confirmed bool) error
}

// A Link is an initiator's way to one peer, for the life of one connection.
type Link interface {
	// Attach makes a peer's area usable. An error that wraps fault.ErrNoPath moves on to the next path.
	Attach(ctx context.Context, area memory.Description, ticket []byte) (Remote, error)
	// Carries returns nil if the link can move bytes between this local area and the remote, and otherwise
	// why not, as fault.ErrNoPath. A nil local asks about atomic operations. It does not wait.
	Carries(local *memory.Area, remote Remote) error
	// Plan prepares a list, which it may keep and nobody changes. With reused the plan will be started
	// many times, also at once; otherwise it is started once, and Plan is on that request's critical path.
	Plan(list *List, reused bool) (Plan, error)
	// Atomic is like Plan.Start. done gets the word's earlier value.
	Atomic(ctx context.Context, remote Remote, offset int64, op memory.Atomic, done func(old uint64, err error))
	// Add is like Plan.Start, for 1 to memory.MaxSums, which it may keep until done. They are added in no order.
	Add(ctx context.Context, sums []Sum, done func(error))
	// Close is called after every remote and plan is closed.
	Close()
}

// A Sum adds Delta to a 64-bit word, atomically.
type Sum struct {
	Remote Remote
	Offset int64
	Delta  uint64
}

// JoinedBytes is the most that a Joiner puts. More is better spread over several streams.
const JoinedBytes = 256 << 10

// A Joiner is a Link that can spare sums the wait for the answer to a short put.
type Joiner interface {
	// PutAndAdd is a put and then an Add, which happens only once the put's bytes are visible.
	// If the two are too long, it does nothing, not even call done, and returns false.
	PutAndAdd(ctx context.Context, list *List, sums []Sum, done func(error)) bool
}

// An Indexer is a Link that can move pages by their indices, without a piece for each. It carries every local area.
type Indexer interface {
	// PlanPages returns nil if these need pieces after all. It may wait.
	PlanPages(pages *Pages) (PagePlan, error)
}

// Pages are the descriptors of a prepared list that are all of one size. Neither side is empty.
type Pages struct {
	Locals  []*memory.Area
	Remotes []Remote
	// Local and Remote yield each page's place in Locals or Remotes, and its offset there.
	Local, Remote iter.Seq2[uint32, int64]
	Bytes         int64
}

// A PagePlan is Pages that are ready to move, also many times at once.
type PagePlan interface {
	// Room returns, without waiting, the best place for count indices of the host, or nil. The caller releases it.
	Room(count int) *memory.Stage
	// Reaches reports whether Move can read indices in this memory.
	Reaches(indices device.Memory) bool
	// Move is Plan.Start for count pages that the local and the remote side pick, but waits. If it refuses an index, no byte changes.
	Move(ctx context.Context, direction Direction, sides [2]memory.Indices, count int) error
	// Close is as a Plan's.
	Close()
}

// An Expectant is a Plan that can tell when a running goroutine will take its start over, so that the caller need not make way for a new one.
type Expectant interface {
	Expected() bool
}

// A Registrar is a Link that registers a local area at its first use, which may wait for running kernels.
type Registrar interface {
	// Register does that now, for as long as each area lives. The link has an attached Remote.
	Register(ctx context.Context, locals []*memory.Area) error
}

// A Settler is a Link whose failed writes may still be on the connection's streams.
type Settler interface {
	// Settle returns nil once none that had failed before the call can land. After an error, only the connection's end at the target proves that.
	Settle(ctx context.Context) error
}

// A Fencer is a Transport whose failed writes may land even after their connection has ended.
type Fencer interface {
	// Fence returns nil once none to this peer, over any connection, that had failed before the call can land.
	Fence(ctx context.Context, peer Peer) error
}

// A Remote is a peer's area.
type Remote interface {
	// Mapped returns the area itself if it is in this process's address space, and otherwise nil.
	Mapped() *memory.Area
	// Close is called when no operation uses the remote. Plans that name it may be closed later, but are not started again.
	Close()
}

// A List is a request's pieces on one link. No piece is empty, and there is at least one.
// Where pieces overlap at their destination, any of them may win.
type List struct {
	Locals  []*memory.Area
	Remotes []Remote
	Pieces  []Piece
	// Bytes is the sum of the pieces' sizes.
	Bytes int64
}

// A Piece is a run of bytes that is contiguous on both sides. Local and Remote index the list's tables.
type Piece struct {
	Local, Remote                   uint32
	LocalOffset, RemoteOffset, Size int64
}

// AppendPiece appends next, or lengthens the last piece if next continues it on both sides.
func AppendPiece(pieces []Piece, next Piece) []Piece {
	if len(pieces) > 0 {
		last := &pieces[len(pieces)-1]
		if last.Local == next.Local && last.Remote == next.Remote &&
			last.LocalOffset+last.Size == next.LocalOffset && last.RemoteOffset+last.Size == next.RemoteOffset {
			last.Size += next.Size
			return pieces
		}
	}
	return append(pieces, next)
}

// Direction says which side is written.
type Direction uint8

// The directions.
const (
	Put Direction = iota
	Get
)

// A Plan is a list that is ready to move.
type Plan interface {
	// Start returns at once, however long the list, and calls done exactly once, perhaps before it returns.
	// done does not block, and may close the plan if it is not reused.
	//
	// done(nil) says that all bytes are visible at their destination, to its CPU and to its device's kernels.
	// With any result, nothing touches the local areas after done. When ctx ends, done follows promptly,
	// whatever the peer does, with context.Cause(ctx) unless the bytes have arrived. ctx always ends in time,
	// and also when the connection does.
	Start(ctx context.Context, direction Direction, done func(error))
	// Close is called when no start is running. It does not block.
	Close()
}
