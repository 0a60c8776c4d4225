package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/kvcache"
	"github.com/telpher-io/telpher/transfer"
)

// A poster takes puts and gets.
type poster interface {
	post(p *C.telpher_post, get bool) (*job, error)
}

//export telpherPut
func telpherPut(handle C.telpher_handle, p *C.telpher_post, out *C.telpher_handle) C.telpher_status {
	return post(handle, p, false, out)
}

//export telpherGet
func telpherGet(handle C.telpher_handle, p *C.telpher_post, out *C.telpher_handle) C.telpher_status {
	return post(handle, p, true, out)
}

// telpherMove is a put or a get for the Python package. One that has already succeeded gets the handle 0, which spares a poll and a free.
//
//export telpherMove
func telpherMove(handle C.telpher_handle, p *C.telpher_post, get C.int, out *C.telpher_handle) C.telpher_status {
	return serve(func() error {
		j, err := startPost(handle, p, get != 0)
		if *out = 0; err == nil && (!j.ended() || j.request.Wait(context.Background()) != nil) {
			*out = register(j)
		}
		return err
	})
}

func post(handle C.telpher_handle, p *C.telpher_post, get bool, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) { return startPost(handle, p, get) })
}

func startPost(handle C.telpher_handle, p *C.telpher_post, get bool) (*job, error) {
	target, handleErr := find[poster](handle, "endpoint or list")
	postErr := checkSize("post", p)
	if err := cmp.Or(handleErr, postErr); err != nil {
		return nil, err
	}
	return target.post(p, get)
}

func (e *endpoint) post(p *C.telpher_post, get bool) (*job, error) {
	if p.local_indices != nil || p.remote_indices != nil {
		return nil, invalidf("a post on an endpoint has indices: post it on a list")
	}
	local, localErr := readLoneSpan("local", p.local)
	remote, remoteErr := readLoneSpan("remote", p.remote)
	if err := cmp.Or(localErr, remoteErr); err != nil {
		return nil, err
	}
	gpu, _ := e.agent.gpuOf(local) // One span is on one GPU.
	return e.agent.startMove(p, gpu, func(ctx context.Context, opts transfer.PostOptions) *transfer.Request {
		if get {
			return e.Get(ctx, local, remote, opts)
		}
		return e.Put(ctx, local, remote, opts)
	})
}

func readLoneSpan(name string, s *C.telpher_span) (transfer.Span, error) {
	err := checkSize(name, s)
	if err != nil {
		return transfer.Span{}, err
	}
	if s.indices != nil || s.lengths != nil {
		return transfer.Span{}, invalidf("the %s span has indices or lengths: prepare a list of it", name)
	}
	return readSpan(name, s)
}

func (l *list) post(p *C.telpher_post, get bool) (*job, error) {
	if p.local != nil || p.remote != nil {
		return nil, invalidf("a post on a list has spans: post it on an endpoint")
	}
	if p.local_indices == nil && p.remote_indices == nil && p.local_count|p.remote_count == 0 {
		return l.start(p, get, transfer.Selection{})
	}
	var chosen transfer.Selection
	var localErr, remoteErr error
	chosen.Local, chosen.LocalOn, localErr = l.readIndices("local_indices", p.local_indices, p.local_count, p.local_indices_on_gpu != 0)
	chosen.Remote, chosen.RemoteOn, remoteErr = l.readIndices("remote_indices", p.remote_indices, p.remote_count, p.remote_indices_on_gpu != 0)
	// Only the wrappers go, and the zero Memory has none.
	release := func() { _, _ = chosen.LocalOn.Free(), chosen.RemoteOn.Free() }
	if err := cmp.Or(localErr, remoteErr); err != nil {
		release()
		return nil, err
	}
	j, err := l.start(p, get, chosen)
	if err != nil {
		release()
	} else if chosen.LocalOn.Size()+chosen.RemoteOn.Size() > 0 {
		go func() {
			<-j.done
			release()
		}()
	}
	return j, err
}

func (l *list) start(p *C.telpher_post, get bool, chosen transfer.Selection) (*job, error) {
	return l.agent.startMove(p, l.gpu, func(ctx context.Context, opts transfer.PostOptions) *transfer.Request {
		if get {
			return l.Get(ctx, chosen, opts)
		}
		return l.Put(ctx, chosen, opts)
	})
}

// readIndices returns one side's indices, on the host or in the caller's memory on the list's GPU.
func (l *list) readIndices(name string, first *C.int64_t, count C.size_t, onGPU bool) (indices []int, on device.Memory, err error) {
	switch {
	case !onGPU || first == nil || count == 0:
		// An int has 64 bits on every platform that the library is built for, and the list copies what it keeps.
		indices, err = array(name, (*int)(unsafe.Pointer(first)), count)
	case l.gpu == nil:
		err = invalidf("%s are on a GPU, and the local side is on none", name)
	case count > limit.Descriptors:
		err = tooMany(name, count)
	default:
		on, err = l.gpu.WrapMemory(uintptr(unsafe.Pointer(first)), int64(count)*int64(unsafe.Sizeof(*first)))
	}
	return indices, on, err
}

func (a *agent) startMove(p *C.telpher_post, gpu *device.Device, start func(context.Context, transfer.PostOptions) *transfer.Request) (*job, error) {
	notification, err := array("bytes of notification", (*byte)(p.notification), p.notification_bytes)
	if err != nil {
		return nil, err
	}
	after, err := a.marker.mark(gpu, uintptr(p.stream), p.unordered != 0)
	if err != nil {
		return nil, err
	}
	return startRequest(p.timeout_ns, after, func(ctx context.Context) *transfer.Request {
		return start(ctx, transfer.PostOptions{Notify: notification, After: after})
	})
}

// startRequest posts a request with a timeout, unless that is zero. It closes after, which may be nil, once the request has ended.
func startRequest(timeout C.int64_t, after *device.Event, start func(context.Context) *transfer.Request) (*job, error) {
	if timeout < 0 {
		return nil, errors.Join(invalidf("a timeout of %d ns for a transfer, which always has a limit", timeout), after.Close())
	}
	if timeout == 0 && after == nil {
		return requestJob(start(context.Background())), nil
	}
	ctx, cancel := within(cmp.Or(timeout, -1))
	request := start(ctx)
	go func() {
		<-request.Done()
		cancel()
		after.Close()
	}()
	return requestJob(request), nil
}

func requestJob(r *transfer.Request) *job {
	return &job{done: r.Done(), cancel: r.Cancel, request: r, outcome: func(ctx context.Context) ([]kvcache.Result, error) {
		return nil, r.Wait(ctx)
	}}
}
