package offload

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/bench/transferbench"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/kvcache/peers"
	"github.com/telpher-io/telpher/transfer"
)

// peers compares loads from the arena of a `telpher serve` on loopback with plain gets on the same path.
func (s *suite) peers() error {
	for _, path := range []string{"tcp-cleartext", "tcp"} {
		limit, err := s.plainGets(path)
		if err != nil {
			return err
		}
		for _, w := range s.workloads {
			samples, err := s.loadFromPeer(w, path != "tcp")
			if err != nil {
				return err
			}
			s.compare(fmt.Sprintf("peer load %s, %s", w.name, path), samples.Rates(w.bytes()), "GB/s", limit.Name, bench.Once(limit.Value))
		}
	}
	return nil
}

// plainGets returns the row of `telpher bench transfer` whose gets, like a load, run through more memory than the CPU's caches hold.
func (s *suite) plainGets(path string) (bench.Row, error) {
	rows, err := transferbench.Run(s.ctx, transferbench.Options{
		Device: s.Device, Quick: s.Quick, Command: s.Command, Progress: io.Discard,
		Paths: []string{path}, Memories: []string{"host"}, Sizes: []int64{int64(s.pick(32, 1)) << 20}, InFlight: []int{16},
	})
	for _, row := range rows {
		if strings.HasPrefix(row.Name, path+" get") {
			row.Name = "bench transfer: " + row.Name
			return row, nil
		}
	}
	return bench.Row{}, errors.Join(errors.New("no plain gets were measured"), err)
}

func (s *suite) loadFromPeer(w workload, cleartext bool) (samples bench.Samples, err error) {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	address, secret, ram := port.Addr().String(), rand.Text(), 2*w.bytes()
	port.Close()
	settings := []string{
		"TELPHER_PEERS=" + address, "TELPHER_PEER_LISTEN=" + address, "TELPHER_PEER_SECRET=" + secret,
		"TELPHER_PEER_CLEARTEXT=" + fmt.Sprint(cleartext), "TELPHER_POLICY=lru",
	}
	err = s.withServer(ram, settings, func(socket string) error {
		group := peers.New(peers.Options{Agent: transfer.Options{Secret: secret, Cleartext: cleartext}, Static: []string{address}})
		r, err := openRig(s.ctx, s.Device, w, kvcache.Options{RAMBytes: ram, Policy: "lru", Backends: []kvcache.Backend{group}})
		if err != nil {
			return err
		}
		defer r.close()
		lender := &rig{pages: r.pages}
		if err = lender.attach(kvcache.Options{Server: socket}); err == nil {
			samples, err = s.loadRounds(r, lender)
		}
		if lender.cache != nil {
			err = errors.Join(err, lender.cache.Close(s.ctx))
		}
		return err
	})
	return samples, err
}

// loadRounds times a lookup and a load of prompts that only the lender has. The first round opens the streams, and is not counted.
func (s *suite) loadRounds(r, lender *rig) (samples bench.Samples, err error) {
	for range 1 + s.rounds(5, 1) {
		p := newPrompt(r.chunks())
		load := func() error {
			if _, err := r.namespace.Lookup(s.ctx, p, kvcache.LookupOptions{}); err != nil {
				return err
			}
			return r.loadAll(p, kvcache.Peer)
		}
		if err := steps(r.reset, func() error { return lender.store(p) }, timed(&samples, load), r.checkAll); err != nil {
			return nil, err
		}
	}
	return samples[1:], nil
}
