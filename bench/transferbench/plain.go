package transferbench

import (
	"cmp"
	"crypto/rand"
	"crypto/subtle"
	"encoding/binary"
	"io"
	"net"
	"net/url"
	"time"
)

const (
	// plainBufferBytes is the piece in which the bare socket moves a request's bytes.
	plainBufferBytes = 1 << 20
	plainTimeout     = time.Minute
)

// listenPlain serves a bare socket, one client at a time. A request says how many bytes follow it, and how many to send back.
func listenPlain(listen string, card *Card) (net.Listener, error) {
	host, _, err := net.SplitHostPort(cmp.Or(listen, "127.0.0.1:0"))
	if err != nil {
		return nil, err
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(host, "0"))
	if err != nil {
		return nil, err
	}
	token := rand.Text()
	_, card.Plain, _ = net.SplitHostPort(listener.Addr().String())
	card.Token = token
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			servePlain(conn, token)
		}
	}()
	return listener, nil
}

func servePlain(conn net.Conn, token string) {
	defer conn.Close()
	buffer := make([]byte, plainBufferBytes)
	_ = conn.SetDeadline(time.Now().Add(10 * time.Second))
	if _, err := io.ReadFull(conn, buffer[:len(token)]); err != nil || subtle.ConstantTimeCompare(buffer[:len(token)], []byte(token)) != 1 {
		return
	}
	_ = conn.SetDeadline(time.Now().Add(plainTimeout))
	for {
		var sizes [2]int64
		if binary.Read(conn, binary.LittleEndian, &sizes) != nil || pump(conn.Read, buffer, sizes[0]) != nil || pump(conn.Write, buffer, sizes[1]) != nil {
			return
		}
	}
}

func pump(move func([]byte) (int, error), buffer []byte, size int64) error {
	for size > 0 {
		n, err := move(buffer[:min(size, int64(len(buffer)))])
		if err != nil {
			return err
		}
		size -= int64(n)
	}
	return nil
}

// plain times the bytes of a shape's requests over one bare socket, all of those in flight to a round trip.
func (s *suite) plain(sh shape, direction int) (micros float64, err error) {
	address, err := url.Parse(s.Target.Address.String())
	if err != nil {
		return 0, err
	}
	conn, err := net.DialTimeout("tcp", net.JoinHostPort(address.Hostname(), s.Target.Plain), plainTimeout)
	if err != nil {
		return 0, err
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(plainTimeout))
	if _, err := io.WriteString(conn, s.Target.Token); err != nil {
		return 0, err
	}
	sizes, buffer := [2]int64{sh.bytes() * int64(sh.inFlight), 1}, make([]byte, plainBufferBytes)
	if direction == get {
		sizes = [2]int64{0, sizes[0]}
	}
	// The sizes share a write with the first bytes, as a frame's head does.
	headBytes := int64(binary.Size(sizes))
	micros, err = s.repeat(func() error {
		binary.LittleEndian.PutUint64(buffer, uint64(sizes[0]))
		binary.LittleEndian.PutUint64(buffer[8:], uint64(sizes[1]))
		return cmp.Or(pump(conn.Write, buffer, headBytes+sizes[0]), pump(conn.Read, buffer, sizes[1]))
	})
	return micros / float64(sh.inFlight), err
}
