package transferbench

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/ucx"
)

const (
	put = iota
	get
)

var directions = [...]string{put: "put", get: "get"}

// A rig is the initiator on one path, with a region like the target's.
type rig struct {
	*suite
	path     transfer.Path
	agent    *transfer.Agent
	endpoint *transfer.Endpoint
	local    *transfer.Region
	remote   transfer.Key
	queue    *device.Queue
}

// A figure is the microseconds between completions, and the time of single requests.
type figure struct {
	micros    float64
	latencies bench.Samples
}

func (s *suite) openRig(path, memory string, remote transfer.Key) (_ *rig, err error) {
	r := &rig{suite: s, path: transfer.Path(path), remote: remote}
	opts := transfer.Options{Streams: s.Streams}
	switch path {
	case cleartext:
		r.path, opts.Cleartext = transfer.TCP, true
	case string(transfer.UCX):
		if s.Target.NoUCX != "" {
			return nil, fmt.Errorf("%w: the target has no UCX: %s", transfer.ErrNoPath, s.Target.NoUCX)
		}
		// UCX keeps to loopback unless the agent listens more widely.
		opts.Transports, opts.Listen = []transfer.Transport{ucx.New(ucx.Options{})}, s.Listen
	}
	if r.agent, err = transfer.NewAgent(opts); err != nil {
		return nil, err
	}
	if r.queue, err = s.Device.NewQueue(device.QueueOptions{}); err == nil {
		r.endpoint, err = r.agent.Connect(s.ctx, s.Target.Address, transfer.EndpointOptions{Path: r.path})
	}
	if err == nil {
		r.local, err = allocate(s.ctx, r.agent, s.Device, memory, regionBytes(s.Quick))
	}
	if err == nil {
		_, err = r.endpoint.Route(s.ctx, r.local.Key(), remote)
	}
	if err != nil {
		return nil, errors.Join(err, r.close())
	}
	return r, nil
}

func (r *rig) close() error {
	err := r.agent.Close(context.WithoutCancel(r.ctx))
	if r.queue != nil {
		err = errors.Join(err, r.queue.Close())
	}
	return err
}

// offsets returns where the descriptors of all requests in flight lie: side by side, or for batches in random places.
func (sh shape) offsets(room int64, seed uint64) []int64 {
	offsets := make([]int64, sh.batch*sh.inFlight)
	var places []int
	if sh.batch > 1 {
		places = rand.New(rand.NewPCG(seed, 0)).Perm(int(min(room/sh.size, 4*int64(len(offsets)))))
	}
	for i := range offsets {
		if offsets[i] = int64(i) * sh.size; places != nil {
			offsets[i] = int64(places[i]) * sh.size
		}
	}
	return offsets
}

// measure puts fresh bytes, wipes them here, gets them back and compares.
func (r *rig) measure(sh shape) (figures [2]figure, err error) {
	here, there := sh.offsets(r.local.Size(), 1), sh.offsets(r.local.Size(), 2)
	post, release, err := r.poster(sh, here, there)
	if err != nil {
		return figures, err
	}
	defer release()
	var extent int64
	for _, offset := range here {
		extent = max(extent, offset+sh.size)
	}
	want, got := freshBytes(extent), make([]byte, extent)
	for direction, contents := range [...][]byte{put: want, get: got} {
		if err := r.exchange(contents, true); err != nil {
			return figures, err
		}
		if figures[direction], err = r.time(sh, func(slot int) *transfer.Request { return post(direction, slot) }); err != nil {
			return figures, err
		}
	}
	if err := r.exchange(got, false); err != nil {
		return figures, err
	}
	for _, offset := range here {
		if !bytes.Equal(got[offset:][:sh.size], want[offset:][:sh.size]) {
			return figures, fmt.Errorf("wrong bytes came back at offset %d", offset)
		}
	}
	return figures, nil
}

// poster returns what posts the request of one of the slots in flight. Batches are prepared lists.
func (r *rig) poster(sh shape, here, there []int64) (post func(direction, slot int) *transfer.Request, release func(), err error) {
	if sh.batch == 1 {
		return func(direction, slot int) *transfer.Request {
			local, remote := r.local.Span(here[slot], sh.size), r.remote.Span(there[slot], sh.size)
			if direction == put {
				return r.endpoint.Put(r.ctx, local, remote, transfer.PostOptions{})
			}
			return r.endpoint.Get(r.ctx, local, remote, transfer.PostOptions{})
		}, func() {}, nil
	}
	lists := make([]*transfer.List, sh.inFlight)
	for slot := range lists {
		local, remote := make([]transfer.Span, sh.batch), make([]transfer.Span, sh.batch)
		for i := range sh.batch {
			local[i], remote[i] = r.local.Span(here[slot*sh.batch+i], sh.size), r.remote.Span(there[slot*sh.batch+i], sh.size)
		}
		if lists[slot], err = r.endpoint.Prepare(r.ctx, local, remote); err != nil {
			return nil, nil, err
		}
	}
	var chosen transfer.Selection
	switch sh.picked {
	case byIndex:
		chosen.Local, chosen.Remote = rand.Perm(sh.batch), rand.Perm(sh.batch)
	case byDeviceIndex:
		if chosen.LocalOn, err = r.upload(rand.Perm(sh.batch)); err == nil {
			chosen.RemoteOn, err = r.upload(rand.Perm(sh.batch))
		}
		if err != nil {
			return nil, nil, err
		}
	}
	post = func(direction, slot int) *transfer.Request {
		if direction == put {
			return lists[slot].Put(r.ctx, chosen, transfer.PostOptions{})
		}
		return lists[slot].Get(r.ctx, chosen, transfer.PostOptions{})
	}
	return post, func() {
		for _, list := range lists {
			list.Close()
		}
	}, nil
}

// upload returns indices in memory that goes when the device closes.
func (r *rig) upload(indices []int) (device.Memory, error) {
	var words []byte
	for _, index := range indices {
		words = binary.NativeEndian.AppendUint64(words, uint64(index))
	}
	m, err := r.Device.Alloc(device.Local, int64(len(words)))
	if err == nil {
		err = r.queue.Write(r.ctx, m, words)
	}
	return m, err
}

// time keeps a request in flight in each slot. A round lasts until its last request has ended.
func (r *rig) time(sh shape, post func(slot int) *transfer.Request) (f figure, err error) {
	requests, posted := make([]*transfer.Request, sh.inFlight), make([]time.Time, sh.inFlight)
	f.micros, err = r.pace(func(warm bool, until time.Time) (count int, err error) {
		for slot := range requests {
			posted[slot], requests[slot] = time.Now(), post(slot)
		}
		for slot, open := 0, len(requests); open > 0; slot = (slot + 1) % len(requests) {
			err = cmp.Or(err, requests[slot].Wait(r.ctx))
			now := time.Now()
			if count++; warm {
				f.latencies = append(f.latencies, now.Sub(posted[slot]))
			}
			if err == nil && now.Before(until) {
				posted[slot], requests[slot] = now, post(slot)
			} else {
				open--
			}
		}
		return count, err
	})
	return f, err
}

// exchange writes contents to the front of the local region, or reads them from there.
func (r *rig) exchange(contents []byte, write bool) error {
	if direct := r.local.Bytes(); direct != nil && write {
		copy(direct, contents)
		return nil
	} else if direct != nil {
		copy(contents, direct)
		return nil
	}
	front, err := r.local.Memory().Slice(0, int64(len(contents)))
	if err != nil {
		return err
	} else if write {
		return r.queue.Write(r.ctx, front, contents)
	}
	return r.queue.Read(r.ctx, contents, front)
}

// freshBytes differ from word to word, and from those of every earlier call.
func freshBytes(size int64) []byte {
	b, word := make([]byte, size+7), rand.Uint64()
	for at := int64(0); at < size; at += 8 {
		word += 0x9e3779b97f4a7c15
		binary.LittleEndian.PutUint64(b[at:], word)
	}
	return b[:size]
}
