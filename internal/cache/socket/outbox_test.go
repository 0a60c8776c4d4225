package socket

import (
	"net"
	"os"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/telpher-io/telpher/internal/testutil"
)

func socketPair(t *testing.T) (pair [2]*net.UnixConn) {
	t.Helper()
	for i, fd := range testutil.Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0))(t) {
		file := os.NewFile(uintptr(fd), "socket")
		pair[i] = testutil.Must(net.FileConn(file))(t).(*net.UnixConn)
		file.Close()
		t.Cleanup(func() { pair[i].Close() })
	}
	return pair
}

// Nothing is read until all is sent, so the socket fills in the middle of a frame.
func TestOutboxKeepsOrderAndNeverBlocks(t *testing.T) {
	const senders, frames = 4, 500
	pair := socketPair(t)
	outbox := NewOutbox(pair[0], 1)
	var sending sync.WaitGroup
	for sender := range uint64(senders) {
		sending.Go(func() {
			for i := range frames {
				[]func(uint64, Message){outbox.Send, outbox.Send, outbox.Queue}[i%3](sender, &Stats{strings.Repeat("x", 7*i)})
			}
		})
	}
	sending.Wait()
	var next [senders]int
	reader := NewReader(pair[1], MaxReplyBytes)
	for range senders * frames {
		f := testutil.Must(reader.Next())(t)
		if got := len(f.Message.(*Stats).JSON) / 7; got != next[f.Call] {
			t.Fatalf("sender %d: got frame %d, want %d", f.Call, got, next[f.Call])
		}
		next[f.Call]++
	}
}
