package transfer

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// Package kerneltest has the tests that need no look inside.

// signalOfItsOwn returns an agent's endpoint to itself, a region of it, and options for kernels of that region's device.
func signalOfItsOwn(t *testing.T) (*Endpoint, *Region, KernelOptions) {
	dev, agent := devicetest.Open(t, "host"), testutil.Must(NewAgent(Options{}))(t)
	t.Cleanup(func() { testutil.Check(t, agent.Close(context.Background())) })
	return testutil.Must(agent.Connect(t.Context(), agent.Address(), EndpointOptions{}))(t),
		testutil.Must(agent.Register(testutil.Must(dev.Alloc(device.Local, signalBytes))(t), ReadWrite))(t), KernelOptions{Device: dev}
}

func TestAKernelsRequestDoesNotTakeADeregisteredRegionForFreedMemory(t *testing.T) {
	endpoint, region, opts := signalOfItsOwn(t)
	request, _, err := endpoint.PrepareKernel(t.Context(), nil, nil, []Span{region.Span(0, signalBytes)}, opts)
	testutil.Check(t, err)
	// Within a process the request holds the peer's own area, and can look before the revocation arrives.
	region.area.End()
	request.checkMemory()
	testutil.Check(t, region.Close(t.Context()))
	if err := request.Err(); !errors.Is(err, ErrStale) {
		t.Errorf("got %v, want %v", err, ErrStale)
	}
}

func TestTheContextOfPrepareKernelNeverEndsTheRequestItReturns(t *testing.T) {
	endpoint, region, opts := signalOfItsOwn(t)
	// A long list leaves time between the last wait and the return.
	inline := []Span{region.Span(0, 0).Strided(1<<14, 0)}
	for limit, made := 100*time.Microsecond, 0; made < 20; limit += limit / 20 {
		ctx, cancel := context.WithTimeout(t.Context(), limit)
		request, _, err := endpoint.PrepareKernel(ctx, nil, nil, inline, opts)
		if cancel(); err == nil {
			made, err = made+1, errors.Join(request.Err(), request.Close(t.Context()))
			testutil.Check(t, err)
		} else if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatal(err)
		}
	}
}

// PrepareKernel's context can end at any moment of the planning.
func TestAPlanHasItsValuesEvenIfTheRequestHasEnded(t *testing.T) {
	for i := range 50_000 {
		plan := &kernelPlan{anchor: newRequest(t.Context())}
		plan.anchor.Cancel()
		if plan.addValues(signalBytes) == nil {
			t.Fatalf("plan %d has no values", i)
		}
	}
}
