package socket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/telpher-io/telpher/internal/cache/owner"
	"github.com/telpher-io/telpher/internal/cache/proto"
	"github.com/telpher-io/telpher/internal/sys/fdlimit"
)

const (
	// MaxClients bounds the connections at any time.
	MaxClients = 1024
	// helloFiles is how many descriptors come with Hello.
	helloFiles = 2
	// acceptPause is how long the server waits after a failed accept.
	acceptPause = 100 * time.Millisecond
)

type server struct {
	listener *Listener
	owner    *owner.Owner
	log      *slog.Logger
	epoch    uint64
	// successor has room for the one that is accepted, and is nil if none may be. stop ends the serving.
	successor chan *Successor
	stop      context.CancelFunc
}

// Serve serves clients until ctx ends, and then disconnects them. The caller closes the owner and the listener.
func Serve(ctx context.Context, l *Listener, o *owner.Owner, log *slog.Logger) {
	(&server{listener: l, owner: o, log: log}).run(ctx)
}

func (s *server) run(life context.Context) {
	l, log := s.listener, s.log
	defer context.AfterFunc(life, l.withdraw)()
	ctx, stop := context.WithCancel(life)
	defer stop()
	s.epoch, s.stop = rand.Uint64()|1, stop
	var running sync.WaitGroup
	defer running.Wait()
	keeping, stopKeeping := context.WithCancel(ctx)
	defer stopKeeping()
	running.Go(func() { (&keeper{Listener: l, log: log}).run(keeping) })
	for {
		conn, err := l.accept()
		if errors.Is(err, net.ErrClosed) || errors.Is(err, os.ErrDeadlineExceeded) {
			return
		} else if err != nil {
			log.Warn("cannot accept a client: each takes four open files (ulimit -n)", "error", err)
			time.Sleep(acceptPause)
			continue
		}
		if err := l.Room(); err != nil {
			refuse(conn, err)
			conn.Close()
			continue
		}
		l.clients.Add(1)
		running.Go(func() {
			defer l.clients.Add(-1)
			s.serve(ctx, conn)
		})
	}
}

// Room returns nil unless a further client would be refused. It takes neither a client's place nor a descriptor to find out.
// It does not count that client's connection: a probe of readiness has one of its own open, which stands for it.
func (l *Listener) Room() error { return room(l.clients.Load(), helloFiles) }

// room says why there is none for a further client. The last descriptors are kept for the chunks' files.
func room(clients int32, filesToCome int) error {
	if clients >= MaxClients {
		return fmt.Errorf("%w: %w: the server has %d clients", proto.ErrUnavailable, proto.ErrLimit, clients)
	}
	if err := fdlimit.SpareAfter(filesToCome); err != nil {
		return fmt.Errorf("%w: %w: in the server, which has %d clients, %w", proto.ErrUnavailable, proto.ErrLimit, clients, err)
	}
	return nil
}

func refuse(conn *net.UnixConn, reason error) {
	_ = Greet(conn, Frame{Message: &Reply{Err: reason}}, nil) // The connection is closed either way.
}

func (s *server) serve(ctx context.Context, conn *net.UnixConn) {
	spare := context.AfterFunc(ctx, func() { conn.Close() })
	defer spare()
	_ = conn.SetDeadline(time.Now().Add(handshakeTimeout)) // Fails only on a closed connection, as the read then does.
	greeting, files, err := ReadGreeting(conn)
	defer CloseAll(files)
	if _, replaces := greeting.Message.(*Replace); replaces && spare() {
		if err = s.giveWay(ctx, conn); err == nil {
			return
		}
	}
	defer conn.Close()
	if err == nil {
		// Clients that come at once are all accepted before their descriptors arrive.
		err = room(s.listener.clients.Load()-1, 0)
	}
	if err == nil {
		err = checkHello(greeting, files)
	}
	var watch *drainWatch
	if err == nil {
		watch, err = watchDrain(files, func() { conn.Close() })
	}
	if err != nil {
		// Connecting and leaving is how scripts see whether the server is up.
		if !errors.Is(err, io.EOF) && ctx.Err() == nil {
			s.log.Warn("turned a client away", "error", err)
			refuse(conn, err)
		}
		return
	}
	defer watch.close()
	defer context.AfterFunc(ctx, watch.close)()

	client := s.owner.Connect()
	welcome := &Welcome{Version: Version, Caps: client.Caps(), Geometry: client.Arena().Geometry}
	err = errors.Join(Greet(conn, Frame{Epoch: s.epoch, Message: welcome}, client.Arena().Descriptors()), conn.SetDeadline(time.Time{}))
	if err == nil {
		err = newConnection(s, client, conn).run(ctx)
	}
	conn.Close()
	level := slog.LevelDebug
	if errors.Is(err, ErrProtocol) {
		level = slog.LevelWarn
	}
	s.log.Log(ctx, level, "a client left", "error", err)
	if leased := client.Abandon(); !leased || watch.wait() {
		client.Close()
	}
}

func checkHello(greeting Frame, files []*os.File) error {
	hello, ok := greeting.Message.(*Hello)
	switch {
	case !ok:
		return fmt.Errorf("%w: the first message is not Hello", ErrProtocol)
	case hello.Newest < Version:
		return fmt.Errorf("the client is of an earlier release, which cannot decode compressed chunks (protocol version %d, where the server speaks %d): upgrade the client",
			hello.Newest, Version)
	case hello.Oldest > Version:
		return fmt.Errorf("the client is of a later release (protocol version %d, where the server speaks %d): upgrade the server, and restart it", hello.Oldest, Version)
	case len(files) != helloFiles:
		return fmt.Errorf("%w: Hello came with %d descriptors, not 2; is the server out of open files?", proto.ErrUnavailable, len(files))
	}
	return nil
}
