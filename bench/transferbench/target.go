package transferbench

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"syscall"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/ucx"
)

const (
	hostMemory   = "host"
	deviceMemory = "device"
	maxCardBytes = 1 << 16
)

// MemoryNames is a comma list of what Options.Memories takes.
const MemoryNames = "host,pinned,managed,device"

// A Card is all that an initiator needs to know of a target. It holds the target's secrets.
type Card struct {
	Address transfer.Address        `json:"address"`
	Keys    map[string]transfer.Key `json:"keys"`
	// Plain is the port of a bare socket on the address's host, and Token is what that asks for.
	Plain string `json:"plain"`
	Token string `json:"token"`
	// NoUCX says why the target lacks that transport, if it does.
	NoUCX string `json:"no_ucx,omitempty"`
}

// ReadCard reads what Serve wrote.
func ReadCard(r io.Reader) (*Card, error) {
	var card Card
	err := json.NewDecoder(transform.NewReader(io.LimitReader(r, maxCardBytes), unicode.BOMOverride(transform.Nop))).Decode(&card)
	if errors.Is(err, io.EOF) {
		err = errors.New("it is empty")
	} else if err == nil && card.Address == (transfer.Address{}) {
		err = errors.New("it has no address")
	}
	if err != nil {
		return nil, fmt.Errorf("that is not what `telpher bench transfer --serve` prints: %w", err)
	}
	return &card, nil
}

func regionBytes(quick bool) int64 {
	if quick {
		return 16 << 20
	}
	return 512 << 20
}

func allocate(ctx context.Context, agent *transfer.Agent, dev *device.Device, memory string, size int64) (*transfer.Region, error) {
	if memory == hostMemory {
		return agent.Alloc(ctx, size, transfer.ReadWrite)
	}
	kind := map[string]device.Kind{"pinned": device.Pinned, "managed": device.Managed, deviceMemory: device.Local}[memory]
	return agent.AllocOn(ctx, dev, kind, size, transfer.ReadWrite)
}

// Serve is the target. It writes its Card to out, and then does nothing until ctx ends.
func Serve(ctx context.Context, opts Options, out io.Writer) (err error) {
	card := Card{Keys: map[string]transfer.Key{}}
	options := transfer.Options{Listen: opts.Listen, Cleartext: true, Transports: []transfer.Transport{ucx.New(ucx.Options{})}}
	agent, err := transfer.NewAgent(options)
	if err != nil {
		card.NoUCX, options.Transports = err.Error(), nil
		if agent, err = transfer.NewAgent(options); err != nil {
			return err
		}
	}
	defer func() { err = errors.Join(err, agent.Close(context.WithoutCancel(ctx))) }()
	for _, memory := range orDefault(opts.Memories, hostMemory, deviceMemory) {
		region, err := allocate(ctx, agent, opts.Device, memory, regionBytes(opts.Quick))
		if err != nil {
			return err
		}
		card.Keys[memory] = region.Key()
	}
	card.Address = agent.Address()
	plain, err := listenPlain(opts.Listen, &card)
	if err != nil {
		return err
	}
	defer plain.Close()
	if err := json.NewEncoder(out).Encode(card); err != nil {
		return err
	}
	<-ctx.Done()
	return nil
}

func (s *suite) startTarget() (card *Card, stop func() error, err error) {
	cmd := bench.Child(s.ctx, s.Progress, s.Command, "bench", "transfer", "--serve", "--device", s.Device.Info().Name, "--quick="+strconv.FormatBool(s.Quick))
	for _, memory := range s.Memories {
		cmd.Args = append(cmd.Args, "--memory", memory)
	}
	out, err := cmd.StdoutPipe()
	if err != nil {
		return nil, nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, nil, err
	}
	stop = func() error { return errors.Join(cmd.Process.Signal(syscall.SIGTERM), cmd.Wait()) }
	if card, err = ReadCard(out); err != nil {
		return nil, nil, fmt.Errorf("the target did not start: %w", stop())
	}
	return card, stop, nil
}
