package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/limit"
	"github.com/telpher-io/telpher/internal/sys/polling"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

func newRequest(ctx context.Context) *Request {
	r := &Request{done: make(chan struct{})}
	r.ctx, r.cancel = context.WithCancelCause(ctx)
	return r
}

func (e *Endpoint) newRequest(ctx context.Context, verb string) *Request {
	r := newRequest(ctx)
	r.endpoint, r.verb = e, verb
	return r
}

// timeOut ends a request after the agent's timeout, unless it has a deadline of its own.
func (a *Agent) timeOut(r *Request) {
	if _, has := r.ctx.Deadline(); !has {
		timer := time.AfterFunc(a.options.Timeout, func() { r.cancel(context.DeadlineExceeded) })
		r.stopTimer = func() { timer.Stop() }
	}
}

// bound starts the agent's timeout. A quick request is on its way by then, or has ended and needs none.
func (r *Request) bound() {
	r.endpoint.mu.Lock()
	defer r.endpoint.mu.Unlock()
	if !r.ended() {
		r.endpoint.agent.timeOut(r)
	}
}

// run posts the request, unless it is refused. start either returns an error or sees to it that moved is called.
// A quick one is first tried in the caller's goroutine, where it must return errWouldWait instead of waiting.
func (r *Request) run(refusal error, quick bool, start func(wait bool) error) *Request {
	if r.notification != nil {
		polling.Sequels.Add(1)
	}
	err := r.admit(true, refusal)
	if err == nil && quick && !r.heldBack() {
		err = start(false)
	} else if err == nil {
		err = errWouldWait
	}
	if errors.Is(err, errWouldWait) {
		r.handedOn.Store(true)
		go func() {
			r.leave()
			err := r.awaitEvent()
			if err == nil {
				err = start(true)
			}
			if err != nil {
				r.finish(err)
			}
		}()
	} else if err != nil {
		r.finish(err)
	}
	r.bound()
	return r
}

func (r *Request) heldBack() bool {
	if r.after == nil {
		return false
	}
	done, err := r.after.Done()
	return !done || err != nil
}

func (r *Request) awaitEvent() error {
	if r.after == nil {
		return nil
	}
	if err := r.after.Wait(r.ctx); err != nil {
		return fmt.Errorf("the work before the request: %w", cmp.Or(context.Cause(r.ctx), err))
	}
	return nil
}

// do runs work in the caller's goroutine, as a request that has entered the regions and that Flush does not report.
func (e *Endpoint) do(ctx context.Context, verb string, local, remote []Key, work func(*Request) error) error {
	if e.zero() {
		return errNoEndpoint
	}
	r := e.newRequest(ctx, verb)
	r.localKeys, r.remoteKeys = local, remote
	r.bound()
	err := r.admit(false, nil)
	if err == nil {
		err = r.enter(true)
	}
	if err == nil {
		err = work(r)
	}
	r.finish(err)
	return r.err
}

func (r *Request) admit(numbered bool, refusal error) error {
	e := r.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	if numbered {
		e.posted++
		r.number = e.posted
	}
	switch {
	case e.closed:
		return errEndpointClosed
	case refusal != nil:
		return refusal
	case len(e.inFlight) >= limit.Requests:
		return fault.Errorf(ErrLimit, "the endpoint has %d requests in flight; wait for some, or put their spans in a list", limit.Requests)
	}
	e.inFlight[r] = struct{}{}
	return context.Cause(r.ctx)
}

func (r *Request) enterSession(wait bool) error {
	s, err := r.endpoint.connected(r.ctx, wait)
	if err != nil {
		return err
	}
	// Stored first, so that a session which ends either turns the request away or finds it.
	r.session.Store(s)
	if !s.users.Enter() {
		r.session.Store(nil)
		return context.Cause(s.conn.Life())
	}
	return nil
}

// enter keeps the request's regions and its session in place until leave.
func (r *Request) enter(wait bool) error {
	agent := r.endpoint.agent
	r.locals = make([]*memory.Area, 0, len(r.localKeys))
	for _, key := range r.localKeys {
		if key.agent != agent.control.Hello.Incarnation {
			return fault.Invalidf("the local side has a key that is not of this agent")
		}
		area := agent.area(key.region.ID)
		if area == nil || area.Description != key.region || !area.Enter() {
			return errRegionClosed
		}
		r.locals = append(r.locals, area)
	}
	if err := r.enterSession(wait); err != nil {
		return err
	}
	if r.writes {
		if err := r.session.Load().passFence(r.ctx, wait); err != nil {
			return err
		}
	}
	r.remotes = make([]*remoteRegion, 0, len(r.remoteKeys))
	for _, key := range r.remoteKeys {
		region, err := r.session.Load().enterRegion(key)
		if err != nil {
			return err
		}
		r.remotes = append(r.remotes, region)
	}
	return nil
}

func (r *Request) leaveRegions() {
	for _, area := range r.locals {
		area.Leave()
	}
	for _, region := range r.remotes {
		region.users.Leave()
	}
	r.locals, r.remotes = nil, nil
}

func (r *Request) leave() {
	r.leaveRegions()
	if s := r.session.Swap(nil); s != nil {
		s.users.Leave()
	}
}

// moved is called when the bytes have arrived, or never will. It does not block.
func (r *Request) moved(err error) {
	if err != nil || r.notification == nil {
		r.finish(err)
		return
	}
	r.landed.Store(true)
	r.leaveRegions()
	go func() {
		_, err := r.session.Load().conn.Call(r.ctx, methodNotify, r.notification)
		if err != nil && len(r.localKeys) > 0 {
			err = fmt.Errorf("the bytes have arrived, but the notification is not confirmed: %w", err)
		}
		r.finish(err)
	}()
}

func (r *Request) finish(err error) {
	if r.leave(); r.selection != nil {
		r.selection.release()
		r.selection = nil
	}
	if r.notification != nil {
		polling.Sequels.Add(-1)
	}
	e := r.endpoint
	if err != nil {
		err = fmt.Errorf("%s %s: %w", r.verb, e.address, err)
	}
	e.mu.Lock()
	delete(e.inFlight, r)
	if err != nil && r.number > 0 && (e.failed == nil || e.failed.number < r.number) {
		e.failed = r
	}
	// Under the mutex, so that a flush which does not find the request in flight ends after it.
	r.end(err)
	e.mu.Unlock()
}

func (r *Request) end(err error) {
	r.err = err
	close(r.done)
	r.cancel(context.Canceled)
	if r.stopTimer != nil {
		r.stopTimer()
	}
}
