package testutil

import (
	"bytes"
	"math"
	"net"
	"sync"
	"testing"
)

// A Relay forwards connections to one address over loopback, where a test can stall, cut and overhear them.
type Relay struct {
	// Address is where to connect instead.
	Address string
	// Up carries what clients send, and Down what they receive.
	Up, Down Valve

	mu      sync.Mutex
	sockets []net.Conn
}

// A Valve is one direction of all a relay's connections.
type Valve struct {
	mu      sync.Mutex
	opened  sync.Cond
	budget  int
	stalled chan struct{}
	// heard has the first bytes of each connection.
	heard map[net.Conn][]byte
}

// NewRelay starts a relay that ends with the test.
func NewRelay(t testing.TB, to string) *Relay {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	r := &Relay{Address: listener.Addr().String()}
	for _, v := range []*Valve{&r.Up, &r.Down} {
		v.opened.L, v.budget, v.heard = &v.mu, math.MaxInt, map[net.Conn][]byte{}
	}
	var accepting, forwarding sync.WaitGroup
	t.Cleanup(func() {
		listener.Close()
		accepting.Wait()
		r.Sever()
		r.Up.Resume()
		r.Down.Resume()
		forwarding.Wait()
	})
	accepting.Go(func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			server, err := net.Dial("tcp", to)
			if err != nil {
				client.Close()
				continue
			}
			r.mu.Lock()
			r.sockets = append(r.sockets, client, server)
			r.mu.Unlock()
			forwarding.Go(func() { r.Up.forward(server, client) })
			forwarding.Go(func() { r.Down.forward(client, server) })
		}
	})
	return r
}

// Sever closes the present connections. New ones work.
func (r *Relay) Sever() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, socket := range r.sockets {
		socket.Close()
	}
}

// Connections counts those made so far.
func (r *Relay) Connections() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.sockets) / 2
}

// StallAfter lets n more bytes through. The channel closes when it holds the next one back.
func (v *Valve) StallAfter(n int) <-chan struct{} {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.budget, v.stalled = n, make(chan struct{})
	v.opened.Broadcast()
	return v.stalled
}

// Resume undoes StallAfter.
func (v *Valve) Resume() { v.StallAfter(math.MaxInt) }

// Heard reports whether these bytes were among the first 256 KiB of a connection.
func (v *Valve) Heard(b []byte) bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, heard := range v.heard {
		if bytes.Contains(heard, b) {
			return true
		}
	}
	return false
}

func (v *Valve) forward(to, from net.Conn) {
	defer to.Close()
	buffer := make([]byte, 64<<10)
	for {
		n, err := from.Read(buffer)
		for rest := buffer[:n]; len(rest) > 0 && err == nil; rest = rest[n:] {
			n, err = to.Write(v.admit(from, rest))
		}
		if err != nil {
			return
		}
	}
}

func (v *Valve) admit(from net.Conn, b []byte) []byte {
	v.mu.Lock()
	defer v.mu.Unlock()
	for v.budget == 0 {
		if v.stalled != nil {
			close(v.stalled)
			v.stalled = nil
		}
		v.opened.Wait()
	}
	b = b[:min(len(b), v.budget)]
	v.budget -= len(b)
	if len(v.heard[from]) < 256<<10 {
		v.heard[from] = append(v.heard[from], b...)
	}
	return b
}
