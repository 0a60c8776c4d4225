package tcp

import (
	"bytes"
	"io"
	"net"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

func checkingSides(t *testing.T) (initiator, target *side) {
	initiator, target = newSide(t, 1, true), newSide(t, 1, true)
	initiator.config.Hello.CheckGets, target.config.Hello.CheckGets = true, true
	return initiator, target
}

func TestCheckedGets(t *testing.T) {
	initiator, target := checkingSides(t)
	l := initiator.connect(t, target.listen(t))
	for _, kind := range []memory.Kind{memory.Host, memory.File} {
		for _, size := range []int{1, smallPayloadBytes + 1, sipBytes, 3*mib + 17} {
			want := random(size)
			local := initiator.area(t, kind, make([]byte, size))
			if move(t, l, transport.Get, whole(local, target.area(t, kind, want))); !bytes.Equal(contents(local), want) {
				t.Errorf("%d bytes of kind %v are wrong", size, kind)
			}
		}
	}
}

// A target that waits for its peer goes on from a private copy.
func TestACheckedGetOutlastsAStall(t *testing.T) {
	initiator, target := checkingSides(t)
	initiator.patience, target.patience, initiator.windowBytes = 0, 0, 64*mib
	l, want := initiator.connect(t, target.listen(t)), random(32*mib)
	local := initiator.host(make([]byte, len(want)))
	if move(t, l, transport.Get, whole(local, target.host(want))); !bytes.Equal(local.Bytes, want) {
		t.Error("the bytes are wrong")
	}
}

// A swapper replaces some bytes wherever one write has them.
type swapper struct {
	io.Writer
	from, to []byte
}

func (s swapper) Write(p []byte) (int, error) {
	return s.Writer.Write(bytes.ReplaceAll(p, s.from, s.to))
}

func swappingRelay(t *testing.T, to string, swap swapper) string {
	listener := testutil.OrPanic(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { listener.Close() })
	carry := func(to, from net.Conn) {
		_, _ = io.Copy(swapper{to, swap.from, swap.to}, from)
		to.Close()
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			far := testutil.OrPanic(net.Dial("tcp", to))
			go carry(far, near)
			go carry(near, far)
		}
	}()
	return listener.Addr().String()
}

func TestAnAlteredGetFails(t *testing.T) {
	const size = 100 * kib
	for name, swap := range map[string]swapper{
		"its bytes":  {from: []byte("the data"), to: []byte("the date")},
		"its offset": {from: piece{1, 8, size}.appendTo(nil), to: piece{1, 9, size}.appendTo(nil)},
	} {
		t.Run(name, func(t *testing.T) {
			initiator, target := checkingSides(t)
			source, local := target.host(bytes.Repeat([]byte("the data"), size)), initiator.host(make([]byte, size))
			l := initiator.connect(t, swappingRelay(t, target.listen(t), swap))
			list := listOf(local, source.ID, transport.Piece{RemoteOffset: 8, Size: size})
			testutil.WantError(t, receive(t, start(t.Context(), l, transport.Get, list)), fault.ErrAltered, "")
			move(t, l, transport.Get, whole(local, target.host(random(size))))
		})
	}
}
