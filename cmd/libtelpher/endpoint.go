package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"unsafe"

	"github.com/telpher-io/telpher/transfer"
)

type endpoint struct {
	*transfer.Endpoint
	agent *agent
}

func (*endpoint) kind() string { return "endpoint" }

func (e *endpoint) flush() *job { return requestJob(e.Flush(context.Background())) }

func (e *endpoint) close(context.Context) error {
	e.Close()
	return nil
}

//export telpherConnect
func telpherConnect(handle C.telpher_handle, peer *C.telpher_peer, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		a, handleErr := find[*agent](handle, "agent")
		peerErr := checkSize("peer", peer)
		if err := cmp.Or(handleErr, peerErr); err != nil {
			return nil, err
		}
		address, err := readAddress(peer)
		if err != nil {
			return nil, err
		}
		connected, err := a.Connect(context.Background(), address, transfer.EndpointOptions{Path: transfer.Path(C.GoString(peer.path))})
		return &endpoint{connected, a}, err
	})
}

func readAddress(peer *C.telpher_peer) (transfer.Address, error) {
	if secret := C.GoString(peer.secret); secret != "" {
		return transfer.AddressFor(C.GoString(peer.address), secret)
	}
	return transfer.ParseAddress(C.GoString(peer.address))
}

//export telpherRoute
func telpherRoute(handle C.telpher_handle, localKey, remoteKey *C.char, out *C.telpher_route) C.telpher_status {
	return serve(func() error {
		e, handleErr := find[*endpoint](handle, "endpoint")
		local, localErr := readKey("the local key", localKey)
		remote, remoteErr := readKey("the remote key", remoteKey)
		outErr := checkSize("route", out)
		if err := cmp.Or(handleErr, localErr, remoteErr, outErr); err != nil {
			return err
		}
		route, err := e.Route(context.Background(), local, remote)
		var found C.telpher_route
		setText(found.path[:], string(route.Path))
		setText(found.reason[:], route.Reason)
		fill(out, found)
		return err
	})
}

//export telpherFetchAdd
func telpherFetchAdd(handle C.telpher_handle, key *C.char, offset C.int64_t, delta C.uint64_t, timeout C.int64_t, out *C.telpher_handle) C.telpher_status {
	return postAtomic(handle, key, timeout, out, func(ctx context.Context, e *endpoint, key transfer.Key) *transfer.Request {
		return e.FetchAdd(ctx, key, int64(offset), uint64(delta))
	})
}

//export telpherCompareAndSwap
func telpherCompareAndSwap(handle C.telpher_handle, key *C.char, offset C.int64_t, expected, value C.uint64_t, timeout C.int64_t, out *C.telpher_handle) C.telpher_status {
	return postAtomic(handle, key, timeout, out, func(ctx context.Context, e *endpoint, key transfer.Key) *transfer.Request {
		return e.CompareAndSwap(ctx, key, int64(offset), uint64(expected), uint64(value))
	})
}

func postAtomic(handle C.telpher_handle, text *C.char, timeout C.int64_t, out *C.telpher_handle,
	start func(context.Context, *endpoint, transfer.Key) *transfer.Request,
) C.telpher_status {
	return create(out, func() (object, error) {
		e, handleErr := find[*endpoint](handle, "endpoint")
		key, keyErr := readKey("the key", text)
		if err := cmp.Or(handleErr, keyErr); err != nil {
			return nil, err
		}
		return startRequest(timeout, nil, func(ctx context.Context) *transfer.Request { return start(ctx, e, key) })
	})
}

//export telpherNotify
func telpherNotify(handle C.telpher_handle, first unsafe.Pointer, bytes C.size_t, timeout C.int64_t, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		e, handleErr := find[*endpoint](handle, "endpoint")
		data, dataErr := array("bytes of notification", (*byte)(first), bytes)
		if err := cmp.Or(handleErr, dataErr); err != nil {
			return nil, err
		}
		return startRequest(timeout, nil, func(ctx context.Context) *transfer.Request { return e.Notify(ctx, data) })
	})
}
