package transfer_test

import (
	"os"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
)

// A failed call returns nil, which its caller may go on to use, if only in a deferred Close.
func TestNilAndZeroValuesAreRefused(t *testing.T) {
	ctx, live := t.Context(), newAgent(t, transfer.Options{})
	span, none := register(t, live, make([]byte, 8)), transfer.PostOptions{}
	var errs []error
	for _, a := range []*transfer.Agent{nil, {}} {
		errs = append(errs, testutil.ErrOf(a.Connect(ctx, live.Address(), transfer.EndpointOptions{})), testutil.ErrOf(a.Receive(ctx)), a.Flush(ctx).Wait(ctx),
			testutil.ErrOf(a.Register(device.Memory{}, transfer.ReadOnly)), testutil.ErrOf(a.RegisterBytes([]byte{1}, transfer.ReadOnly)),
			testutil.ErrOf(a.RegisterFile(os.Stdin, transfer.ReadOnly)), testutil.ErrOf(a.Alloc(ctx, 1, transfer.ReadOnly)), testutil.ErrOf(a.Address().MarshalText()))
		if err := a.Close(ctx); err != nil || a.Name() != "" {
			t.Errorf("no agent has the name %q, and closes with %v", a.Name(), err)
		}
	}
	for _, e := range []*transfer.Endpoint{nil, {}} {
		errs = append(errs, e.Put(ctx, span, span, none).Wait(ctx), e.Get(ctx, span, span, none).Wait(ctx), e.FetchAdd(ctx, span.Key, 0, 1).Wait(ctx),
			e.Notify(ctx, nil).Wait(ctx), e.Flush(ctx).Wait(ctx), testutil.ErrOf(e.Prepare(ctx, nil, nil)), testutil.ErrOf(e.Route(ctx, span.Key, span.Key)))
		e.Close()
	}
	for _, l := range []*transfer.List{nil, {}} {
		errs = append(errs, l.Put(ctx, transfer.Selection{}, none).Wait(ctx))
		l.Close()
	}
	for _, r := range []*transfer.Region{nil, {}} {
		errs = append(errs, connect(t, live, live.Address(), "").Put(ctx, r.Span(0, 8), span, none).Wait(ctx), r.Memory().Free())
		if err := r.Close(ctx); err != nil || r.Size() != 0 || r.Bytes() != nil {
			t.Errorf("no region has %d bytes, and closes with %v", r.Size(), err)
		}
	}
	for _, r := range []*transfer.Request{nil, {}} {
		r.Cancel()
		<-r.Done()
		if errs = append(errs, r.Wait(ctx)); r.Value() != 0 {
			t.Errorf("no request has the value %d", r.Value())
		}
	}
	for _, err := range errs {
		testutil.WantOneOf(t, err, transfer.ErrInvalid)
	}
}
