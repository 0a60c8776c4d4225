package main

// #include "telpher.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"
	"unsafe"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/ucx"
)

type agent struct {
	*transfer.Agent
	devices devices
	marker  marker
	// gpus maps the key of each region on a GPU to its *device.Device, whose streams a post may follow.
	gpus sync.Map
}

func (*agent) kind() string { return "agent" }

//export telpherAgent
func telpherAgent(options *C.telpher_agent_options, out *C.telpher_handle, address *C.char) C.telpher_status {
	return create(out, func() (object, error) {
		opts, optionsErr := readAgentOptions(options)
		text, addressErr := array("address", address, C.TELPHER_ADDRESS_BYTES)
		if err := cmp.Or(optionsErr, addressErr); err != nil {
			return nil, err
		}
		clear(text) // A bad pointer has to fault before there is an agent to lose.
		adoptEnvironment()
		started, err := transfer.NewAgent(opts)
		if err != nil {
			return nil, err
		}
		whole, _ := started.Address().MarshalText() // fails only for the zero Address
		setText(text, string(whole))
		return &agent{Agent: started, devices: devices{owner: "agent"}}, nil
	})
}

func readAgentOptions(o *C.telpher_agent_options) (opts transfer.Options, err error) {
	if o == nil {
		return opts, nil
	}
	if err = checkSize("options", o); err != nil {
		return opts, err
	}
	if o.ucx != 0 {
		opts.Transports = []transfer.Transport{ucx.New(ucx.Options{})}
	}
	opts.Name, opts.Secret = C.GoString(o.name), C.GoString(o.secret)
	opts.Listen, opts.Advertise = C.GoString(o.listen), C.GoString(o.advertise)
	opts.Timeout, opts.Silence = time.Duration(o.timeout_ns), time.Duration(o.silence_ns)
	opts.Streams, opts.Cleartext, opts.TrustOtherUsers = int(o.streams), o.cleartext != 0, o.trust_other_users != 0
	return opts, nil
}

// close leaves the marker's queue to its device.
func (a *agent) close(ctx context.Context) error { return errors.Join(a.Close(ctx), a.devices.close()) }

func (a *agent) flush() *job { return requestJob(a.Flush(context.Background())) }

// gpuOf returns the one GPU that local spans are on, or nil.
func (a *agent) gpuOf(spans ...transfer.Span) (gpu *device.Device, err error) {
	for i, span := range spans {
		if i > 0 && span.Key == spans[i-1].Key {
			continue
		}
		found, _ := a.gpus.Load(span.Key)
		dev, _ := found.(*device.Device)
		if gpu = cmp.Or(gpu, dev); dev != nil && dev.Info().Name != gpu.Info().Name {
			return nil, invalidf("the local side is on %s and on %s: prepare a list for each", gpu.Info().Name, dev.Info().Name)
		}
	}
	return gpu, nil
}

//export telpherReceive
func telpherReceive(handle C.telpher_handle, timeout C.int64_t, out *C.telpher_notification) C.telpher_status {
	return serve(func() error {
		a, handleErr := find[*agent](handle, "agent")
		outErr := checkSize("notification", out)
		if err := cmp.Or(handleErr, outErr); err != nil {
			return err
		}
		// Written before one is taken, so that a bad pointer loses none.
		out.bytes, out.sender[0], out.data[len(out.data)-1] = 0, 0, 0

		ctx, cancel := within(timeout)
		defer cancel()
		n, err := a.Receive(ctx)
		if errors.Is(err, context.DeadlineExceeded) {
			return errPending
		}
		setText(out.sender[:], n.Sender)
		out.bytes = C.size_t(copy(unsafe.Slice((*byte)(&out.data[0]), len(out.data)), n.Data))
		return err
	})
}
