package soak

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/kvcache"
)

const childVariable = "TELPHER_SOAK_CHILD"

// A role is what a client process does, until it is killed or sees what must never happen. It prints numbers, one a line.
type role string

const (
	// worker serves requests, and prints how many loaded bytes it has checked.
	worker role = "worker"
	// storer stores one conversation after another, and prints how many it has flushed.
	storer role = "storer"
	// copier prints 0 once it is ready, and stores conversation Seed when it reads a byte.
	copier role = "copier"
	// hoarder asks for five stores, prints 0, and stops itself.
	hoarder role = "hoarder"
)

type childSpec struct {
	Role    role
	Options kvcache.Options
	Device  string
	Model   model
	Seed    uint64
}

func (spec childSpec) command(t *testing.T) (command *exec.Cmd, variable string) {
	t.Helper()
	return exec.Command("/proc/self/exe"), childVariable + "=" + string(testutil.Must(json.Marshal(spec))(t))
}

func (spec childSpec) start(t *testing.T) *process {
	t.Helper()
	command, variable := spec.command(t)
	return start(t, command, variable)
}

// report returns the last number that a client has printed, or -1.
func (p *process) report() int64 {
	text := p.stdout.String()
	text = text[:max(strings.LastIndexByte(text, '\n'), 0)]
	number, err := strconv.ParseInt(text[strings.LastIndexByte(text, '\n')+1:], 10, 64)
	if err != nil {
		return -1
	}
	return number
}

func (p *process) awaitReport(t *testing.T, least int64) {
	t.Helper()
	p.await(t, func() error { return want(p.report() >= least, "a client has reported %d, not %d", p.report(), least) })
}

func (spec childSpec) run() error {
	ctx := context.Background()
	if spec.Role == hoarder {
		return hoard(ctx, spec)
	}
	dev, err := device.Open(spec.Device)
	if err != nil {
		return err
	}
	spec.Options.Logger = quiet
	cache, err := kvcache.Open(ctx, spec.Options)
	if err != nil {
		return err
	}
	a, err := newActor(cache, dev, spec.Model, spec.Seed, new(tally))
	if spec.Role == copier && err == nil {
		return a.copyOnCue(int(spec.Seed))
	}
	for count := 0; err == nil; count++ {
		if spec.Role == worker {
			err = a.step()
			fmt.Println(a.tally.checkedBytes.Load())
		} else if err = errors.Join(a.must(job{store: true, wait: true}, keys(count, a.Chunks)), cache.Flush(ctx)); err == nil {
			fmt.Println(count + 1)
		}
	}
	return err
}
