package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/telpher-io/telpher/kvcache"
)

type subscription struct {
	*kvcache.Subscription
	// untaken holds the events that did not fit the caller's array. Receiving
	// from it is taking the turn to read, which unlike a mutex can time out.
	untaken chan []kvcache.Event
}

func (*subscription) kind() string { return "subscription" }
func (s *subscription) free()      { s.Close() }

//export telpherSubscribe
func telpherSubscribe(handle C.telpher_handle, out *C.telpher_handle) C.telpher_status {
	return create(out, func() (object, error) {
		n, err := find[*namespace](handle, "namespace")
		if err != nil {
			return nil, err
		}
		ctx, cancel := within(answerTimeout)
		defer cancel()
		s := &subscription{untaken: make(chan []kvcache.Event, 1)}
		s.untaken <- nil
		s.Subscription, err = n.Subscribe(ctx)
		return s, err
	})
}

// next returns up to limit events, or none if ctx ends before there is one.
func (s *subscription) next(ctx context.Context, limit int) (taken []kvcache.Event, err error) {
	var events []kvcache.Event
	select {
	case events = <-s.untaken:
	default:
		select {
		case events = <-s.untaken:
		case <-ctx.Done():
			return nil, nil
		}
	}
	if len(events) == 0 {
		if events, err = s.Next(ctx); errors.Is(err, context.DeadlineExceeded) {
			err = nil
		}
	}
	limit = min(limit, len(events))
	s.untaken <- events[limit:]
	return events[:limit], err
}

//export telpherEvents
func telpherEvents(handle C.telpher_handle, timeout C.int64_t, first *C.telpher_event, capacity C.size_t, count *C.size_t) C.telpher_status {
	return serve(func() error {
		if count == nil {
			return invalidf("count is NULL")
		}
		*count = 0
		s, handleErr := find[*subscription](handle, "subscription")
		out, outErr := structs("events", first, capacity)
		if err := cmp.Or(handleErr, outErr); err != nil {
			return err
		}
		ctx, cancel := within(timeout)
		defer cancel()
		events, err := s.next(ctx, int(capacity))
		for i, e := range events {
			fill(&out[i], C.telpher_event{key: *(*cKey)(unsafe.Pointer(&e.Key)), kind: C.int32_t(e.Kind), group: C.int32_t(e.Group)})
		}
		*count = C.size_t(len(events))
		return err
	})
}
