package offload

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/kvcache"
)

// ClientCommand is the hidden subcommand of `telpher bench` that runs Client.
const ClientCommand = "offload-client"

// repeats is how many jobs one timed order runs, so that telling the processes costs nothing beside them.
const repeats = 4

// A client process reads a setup and then orders, as JSON, and answers each order with an error text.
type (
	setup struct {
		Device, Socket string
		RAMBytes       int64
	}
	order struct {
		Action, Workload string
		Blocks           int
	}
)

// The actions of an order.
const (
	prepare         = "prepare"
	storeRepeatedly = "store"
	loadRepeatedly  = "load"
	check           = "check"
)

type clientProcess struct {
	cmd     *exec.Cmd
	stdin   io.Closer
	orders  *json.Encoder
	answers *json.Decoder
}

func (s *suite) startClient(with setup) (*clientProcess, error) {
	cmd := s.child("bench", ClientCommand)
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	c := &clientProcess{cmd, stdin, json.NewEncoder(stdin), json.NewDecoder(stdout)}
	return c, steps(func() error { return errors.Join(inErr, outErr) }, cmd.Start, func() error { return c.orders.Encode(with) })
}

func (c *clientProcess) call(o order) error {
	var answer string
	if err := errors.Join(c.orders.Encode(o), c.answers.Decode(&answer)); err != nil {
		return fmt.Errorf("a client process has ended: %w", err)
	} else if answer != "" {
		return errors.New(answer)
	}
	return nil
}

func (c *clientProcess) stop() {
	c.stdin.Close()
	_ = c.cmd.Wait() // A failure has shown in an answer.
}

// Client is the client process. It returns when its input ends.
func Client(ctx context.Context, in io.Reader, out io.Writer) error {
	orders, answers := json.NewDecoder(in), json.NewEncoder(out)
	c := &client{ctx: ctx}
	err := orders.Decode(&c.setup)
	if err != nil {
		return err
	}
	if c.device, err = device.Open(c.Device); err != nil {
		return err
	}
	defer c.device.Close()
	defer c.closeRig()
	for {
		var o order
		if err := orders.Decode(&o); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		answer := ""
		if err := c.carryOut(o); err != nil {
			answer = err.Error()
		}
		if err := answers.Encode(answer); err != nil {
			return err
		}
	}
}

type client struct {
	setup
	ctx    context.Context
	device *device.Device
	rig    *rig
	stored prompt
}

func (c *client) closeRig() {
	if c.rig != nil {
		c.rig.close()
		c.rig = nil
	}
}

func (c *client) carryOut(o order) error {
	if err := c.switchTo(o); err != nil {
		return err
	}
	r := c.rig
	store := func() error {
		c.stored = newPrompt(r.chunks())
		return r.store(c.stored)
	}
	switch o.Action {
	case prepare:
		return steps(r.reset, store)
	case storeRepeatedly:
		return steps(slices.Repeat([]func() error{store}, repeats)...)
	case loadRepeatedly:
		return steps(slices.Repeat([]func() error{func() error { return r.loadAll(c.stored, kvcache.RAM) }}, repeats)...)
	}
	return r.checkAll()
}

func (c *client) switchTo(o order) (err error) {
	if c.rig != nil && c.rig.name == o.Workload {
		return nil
	}
	i := slices.IndexFunc(workloads, func(w workload) bool { return w.name == o.Workload })
	if i < 0 {
		return fmt.Errorf("no workload %q", o.Workload)
	}
	w := workloads[i]
	w.blocks = o.Blocks
	opts := kvcache.Options{Server: c.Socket}
	if c.Socket == "" {
		opts.RAMBytes = c.RAMBytes
	}
	c.closeRig()
	c.rig, err = openRig(c.ctx, c.device, w, opts)
	return err
}
