package tcp

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/control"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

const (
	kib = 1 << 10
	mib = 1 << 20
	// soon bounds what has to happen promptly, on a busy machine.
	soon = 20 * time.Second
)

func random(size int) []byte { return testutil.RandomBytes(uint64(size), size) }

// A side is what an agent gives its transport.
type side struct {
	*Transport
	config control.Config
	areas  sync.Map
	lastID uint64
}

func newSide(t testing.TB, streams int, cleartext bool) *side {
	log := slog.New(slog.DiscardHandler)
	s := &side{}
	s.Transport = New(transport.Env{Engine: memory.NewEngine(log), Log: log, Streams: streams, Area: func(id uint64) *memory.Area {
		found, _ := s.areas.Load(id)
		area, _ := found.(*memory.Area)
		return area
	}})
	s.config = control.Config{
		Identity: testutil.OrPanic(control.NewIdentity("a test's secret")), Hello: control.Hello{Cleartext: cleartext}, Silence: time.Hour,
		Stream: func(conn *control.Conn, stream net.Conn) { s.Serve(conn, stream) },
	}
	t.Cleanup(func() {
		if err := errors.Join(s.Close(), s.env.Engine.Close()); err != nil {
			t.Error(err)
		}
	})
	return s
}

func (s *side) register(kind memory.Kind, access memory.Access, size int, b memory.Backing) *memory.Area {
	s.lastID++
	area := memory.NewArea(memory.Description{ID: s.lastID, Size: int64(size), Kind: kind, Access: access}, b)
	s.areas.Store(area.ID, area)
	return area
}

func (s *side) host(content []byte) *memory.Area {
	return s.register(memory.Host, memory.Read|memory.Write, len(content), memory.Backing{Bytes: content})
}

// area returns host memory, or a file, which goes through stages as a GPU's memory does.
func (s *side) area(t testing.TB, kind memory.Kind, content []byte) *memory.Area {
	if kind == memory.Host {
		return s.host(bytes.Clone(content))
	}
	file := testutil.OrPanic(os.Create(filepath.Join(t.TempDir(), "region")))
	t.Cleanup(func() { file.Close() })
	testutil.OrPanic(file.Write(content))
	return s.register(kind, memory.Read|memory.Write, len(content), memory.Backing{File: file})
}

func contents(area *memory.Area) []byte {
	if area.File != nil {
		return testutil.OrPanic(os.ReadFile(area.File.Name()))
	}
	return area.Bytes
}

func (s *side) listen(t testing.TB) string {
	listener := testutil.OrPanic(control.Listen("127.0.0.1:0", s.config))
	t.Cleanup(listener.Close)
	return listener.Addr().String()
}

func (s *side) connect(t testing.TB, address string) *link {
	conn := testutil.OrPanic(control.Dial(t.Context(), address, s.config.Identity.Credentials, s.config))
	l := s.Link(conn)
	t.Cleanup(func() {
		l.Close()
		conn.Close()
	})
	return l.(*link)
}

func listOf(local *memory.Area, id uint64, pieces ...transport.Piece) *transport.List {
	list := &transport.List{Locals: []*memory.Area{local}, Remotes: []transport.Remote{&remote{id: id}}, Pieces: pieces}
	for _, p := range pieces {
		list.Bytes += p.Size
	}
	return list
}

func whole(local, to *memory.Area) *transport.List {
	return listOf(local, to.ID, transport.Piece{Size: local.Size})
}

func start(ctx context.Context, l *link, direction transport.Direction, list *transport.List) <-chan error {
	done := make(chan error, 1)
	testutil.OrPanic(l.Plan(list, false)).Start(ctx, direction, func(err error) {
		done <- err
		close(done)
	})
	return done
}

func receive[T any](t testing.TB, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(soon):
		t.Fatal("it hangs")
	}
	return value
}

func move(t testing.TB, l *link, direction transport.Direction, list *transport.List) {
	t.Helper()
	testutil.Check(t, receive(t, start(t.Context(), l, direction, list)))
}

func update(t testing.TB, l *link, id uint64, offset int64, op memory.Atomic) (old uint64, err error) {
	done := make(chan error, 1)
	l.Atomic(t.Context(), &remote{id: id}, offset, op, func(value uint64, err error) {
		old = value
		done <- err
	})
	err = receive(t, done)
	return old, err
}

func bothModes(t *testing.T, test func(t *testing.T, cleartext bool)) {
	t.Run("cleartext", func(t *testing.T) { test(t, true) })
	t.Run("tls", func(t *testing.T) { test(t, false) })
}
