package proto

// An EventKind says what happened to a chunk. Later releases may add more.
type EventKind uint8

// The kinds of event. Their numbers are part of the socket's protocol and the C ABI.
const (
	// Stored says that lookups now find the chunk, whoever stored it.
	Stored EventKind = iota + 1
	// Evicted says that lookups no longer find it.
	Evicted
	// Lost says that events are missing here, because the subscriber fell 65,536
	// behind or the server was down. Look up again whatever matters.
	Lost
)

// An Event tells of a change to what lookups find.
type Event struct {
	Kind  EventKind
	Shelf Shelf
	Key   Key
}
