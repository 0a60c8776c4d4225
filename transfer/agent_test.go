package transfer_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/transfertest"
)

func TestBadOptions(t *testing.T) {
	for _, opts := range []transfer.Options{
		{Name: strings.Repeat("n", 256)}, {Name: "two\nlines"}, {Listen: "127.0.0.1"}, {Listen: "127.0.0.1:65536"}, {Advertise: "a host"},
		{Secret: "short"}, {Streams: -1}, {Streams: 65}, {Timeout: -1}, {Silence: -1}, {Transports: make([]transfer.Transport, 1)},
	} {
		testutil.WantOneOf(t, testutil.ErrOf(transfer.NewAgent(opts)), transfer.ErrInvalid)
	}
	agent := newAgent(t, transfer.Options{Name: strings.Repeat("n", 255), Streams: 64})
	testutil.WantOneOf(t, testutil.ErrOf(transfer.NewAgent(transfer.Options{Listen: transfertest.HostPort(agent.Address())})), syscall.EADDRINUSE)
	testutil.WantOneOf(t, testutil.ErrOf(agent.Connect(t.Context(), transfer.Address{}, transfer.EndpointOptions{})), transfer.ErrInvalid)
	testutil.WantOneOf(t, testutil.ErrOf(agent.Connect(t.Context(), agent.Address(), transfer.EndpointOptions{Path: "rdma"})), transfer.ErrInvalid)
	testutil.WantOneOf(t, testutil.ErrOf(agent.Connect(t.Context(), agent.Address(), transfer.EndpointOptions{Path: transfer.UCX})), transfer.ErrNoPath)
}

func TestAnAgentAdvertisesWhatItIsToldAndStillReachesItself(t *testing.T) {
	for advertise, want := range map[string]string{"localhost": "localhost:", "::1": "[::1]:", "localhost:7": "localhost:7"} {
		agent := newAgent(t, transfer.Options{Advertise: advertise})
		if got := transfertest.HostPort(agent.Address()); !strings.HasPrefix(got, want) {
			t.Errorf("%q is advertised as %q", advertise, got)
		}
		connect(t, agent, agent.Address(), "")
	}
}

func TestBadRegions(t *testing.T) {
	ctx, agent := t.Context(), newAgent(t, transfer.Options{})
	freed := testutil.Must(devicetest.Open(t, "host").Alloc(device.Local, 8))(t)
	testutil.Check(t, freed.Free())
	testutil.WantOneOf(t, testutil.ErrOf(agent.Register(freed, transfer.ReadOnly)), transfer.ErrClosed)
	open := func(content string, flags int) *os.File {
		name := filepath.Join(t.TempDir(), "region")
		testutil.Check(t, os.WriteFile(name, []byte(content), 0o600))
		file := testutil.Must(os.OpenFile(name, flags, 0))(t)
		t.Cleanup(func() { file.Close() })
		return file
	}
	directory := testutil.Must(os.Open(t.TempDir()))(t)
	defer directory.Close()
	for _, err := range []error{
		testutil.ErrOf(agent.RegisterBytes(make([]byte, 1), 4)),
		testutil.ErrOf(agent.Register(device.Memory{}, transfer.ReadOnly)),
		testutil.ErrOf(agent.Alloc(ctx, -1, transfer.ReadOnly)),
		testutil.ErrOf(agent.AllocOn(ctx, nil, device.Local, 1, transfer.ReadOnly)),
		testutil.ErrOf(agent.RegisterFile(nil, transfer.ReadOnly)),
		testutil.ErrOf(agent.RegisterFile(directory, transfer.ReadOnly)),
		testutil.ErrOf(agent.RegisterFile(open("x", os.O_RDONLY), transfer.WriteOnly)),
		testutil.ErrOf(agent.RegisterFile(open("x", os.O_WRONLY), transfer.ReadOnly)),
		testutil.ErrOf(agent.RegisterFile(open("x", os.O_RDWR|os.O_APPEND), transfer.WriteOnly)),
	} {
		testutil.WantOneOf(t, err, transfer.ErrInvalid)
	}
}

func TestAFileThatShrinksFailsItsRequests(t *testing.T) {
	for _, path := range []transfer.Path{transfer.InProcess, transfer.TCP} {
		ctx, agent := t.Context(), newAgent(t, transfer.Options{})
		file := testutil.Must(os.Create(filepath.Join(t.TempDir(), "region")))(t)
		defer file.Close()
		testutil.Check(t, file.Truncate(8192))
		short := testutil.Must(agent.RegisterFile(file, transfer.ReadOnly))(t).Span(0, 8192)
		testutil.Check(t, file.Truncate(100))
		endpoint, whole := connect(t, agent, agent.Address(), path), register(t, agent, make([]byte, 8192))
		if endpoint.Get(ctx, whole, short, transfer.PostOptions{}).Wait(ctx) == nil || endpoint.Put(ctx, short, whole, transfer.PostOptions{}).Wait(ctx) == nil {
			t.Errorf("%s read bytes that the file does not have", path)
		}
	}
}

func TestEverythingClosesTwiceAndThenRefuses(t *testing.T) {
	ctx, agent := t.Context(), newAgent(t, transfer.Options{})
	region := testutil.Must(agent.Alloc(ctx, 16, transfer.ReadWrite))(t)
	endpoint, local, remote := connect(t, agent, agent.Address(), ""), region.Span(0, 8), region.Span(8, 8)
	list := testutil.Must(endpoint.Prepare(ctx, []transfer.Span{local}, []transfer.Span{remote}))(t)
	for range 2 {
		testutil.Check(t, agent.Close(ctx))
		testutil.Check(t, region.Close(ctx))
		endpoint.Close()
	}
	if region.Bytes() != nil {
		t.Error("a closed region offers the memory that it has freed")
	}
	for _, err := range []error{
		testutil.ErrOf(agent.RegisterBytes(make([]byte, 1), transfer.ReadOnly)),
		testutil.ErrOf(agent.Alloc(ctx, 1, transfer.ReadOnly)),
		testutil.ErrOf(agent.Connect(ctx, agent.Address(), transfer.EndpointOptions{})),
		testutil.ErrOf(agent.Receive(ctx)),
		testutil.ErrOf(endpoint.Prepare(ctx, nil, nil)),
		testutil.ErrOf(endpoint.Route(ctx, local.Key, remote.Key)),
		agent.Flush(ctx).Wait(ctx),
		endpoint.Put(ctx, local, remote, transfer.PostOptions{}).Wait(ctx),
		endpoint.FetchAdd(ctx, remote.Key, 0, 1).Wait(ctx),
		endpoint.Notify(ctx, nil).Wait(ctx),
		list.Get(ctx, transfer.Selection{}, transfer.PostOptions{}).Wait(ctx),
	} {
		testutil.WantOneOf(t, err, transfer.ErrClosed)
	}
}

func TestUnusedMemoryIsReleasedEvenAfterTheContextHasEnded(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	agent := newAgent(t, transfer.Options{})
	region := testutil.Must(agent.RegisterBytes(make([]byte, 8), transfer.ReadOnly))(t)
	testutil.Must(agent.Alloc(ctx, 8, transfer.ReadOnly))(t)
	cancel()
	testutil.Check(t, region.Close(ctx))
	testutil.Check(t, agent.Close(ctx))
}

func TestAPeerThatNeverAnswers(t *testing.T) {
	mute := testutil.Must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer mute.Close()
	address := testutil.Must(transfer.AddressFor(mute.Addr().String(), "a secret of nobody's"))(t)
	const soon = 20 * time.Millisecond
	for want, opts := range map[error]transfer.Options{context.DeadlineExceeded: {Timeout: soon}, transfer.ErrUnreachable: {Silence: soon}} {
		testutil.WantOneOf(t, testutil.ErrOf(newAgent(t, opts).Connect(t.Context(), address, transfer.EndpointOptions{})), want)
	}
}

func TestARequestWaitsForItsEvent(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		ctx, agent := t.Context(), newAgent(t, transfer.Options{})
		source := testutil.Must(agent.AllocOn(ctx, dev, device.Local, 4096, transfer.LocalOnly))(t)
		got := make([]byte, source.Size())
		endpoint, remote := connect(t, agent, agent.Address(), ""), register(t, agent, got)
		queue := testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
		release := devicetest.Hold(t, queue)
		testutil.Check(t, queue.Fill(source.Memory(), []byte{7}))
		opts := transfer.PostOptions{After: testutil.Must(queue.Record())(t)}

		request := endpoint.Put(ctx, source.Span(0, source.Size()), remote, opts)
		soon, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
		defer cancel()
		testutil.WantOneOf(t, endpoint.Put(soon, source.Span(0, source.Size()), remote, opts).Wait(ctx), context.DeadlineExceeded)
		release()
		if testutil.Check(t, request.Wait(ctx)); !bytes.Equal(got, bytes.Repeat([]byte{7}, len(got))) {
			t.Error("the put did not wait for the work that makes its bytes")
		}
	})
}

func TestRequestsThatWaitForASilentPeerShareTheirAttempts(t *testing.T) {
	// No other program takes a port of this address while it is free.
	ctx, target := t.Context(), newAgent(t, transfer.Options{Listen: "127.0.0.2:0"})
	endpoint := connect(t, newAgent(t, transfer.Options{Silence: 3 * time.Second}), target.Address(), "")
	testutil.Check(t, target.Close(ctx))
	testutil.WantOneOf(t, endpoint.Notify(ctx, nil).Wait(ctx), transfer.ErrUnreachable)
	mute := testutil.Must(net.Listen("tcp", transfertest.HostPort(target.Address())))(t)
	defer mute.Close()
	// An attempt each would take them past their deadline.
	var requests []*transfer.Request
	for range 100 {
		requests = append(requests, endpoint.Notify(ctx, nil))
	}
	for _, request := range requests {
		if err := request.Wait(ctx); !errors.Is(err, transfer.ErrUnreachable) || errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v, want only %v", err, transfer.ErrUnreachable)
		}
	}
}
