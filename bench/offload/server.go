package offload

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/telpher-io/telpher/bench"
	"github.com/telpher-io/telpher/kvcache"
)

const serverStartTimeout = 30 * time.Second

// server compares offload through a real `telpher serve`, from one process and from several, with the embedded cache.
func (s *suite) server() error {
	ram, crowd := 2*largest(s.workloads).bytes(), s.pick(8, 2)
	return s.withServer(ram, nil, func(socket string) error {
		var teams [3][]*clientProcess
		for i, team := range []struct {
			socket string
			size   int
		}{{"", 1}, {socket, 1}, {socket, crowd}} {
			for range team.size {
				c, err := s.startClient(setup{Device: s.Device.Info().Name, Socket: team.socket, RAMBytes: ram})
				if err != nil {
					return err
				}
				defer c.stop()
				teams[i] = append(teams[i], c)
			}
		}
		for _, w := range s.workloads {
			rates, err := s.race(teams[:], w)
			if err != nil {
				return err
			}
			for direction, name := range []string{"store", "load"} {
				embedded, one, many := rates[0][direction], rates[1][direction], rates[2][direction]
				s.compare(fmt.Sprintf("server %s %s", name, w.name), one, "GB/s", "the embedded cache", embedded)
				s.compare(fmt.Sprintf("server %s %s, %d processes", name, w.name, crowd), many, "GB/s", "one process", one)
			}
		}
		return nil
	})
}

// race has the teams take turns at a workload, which each team's processes share. It returns their store and load rates.
func (s *suite) race(teams [][]*clientProcess, w workload) ([][2]bench.Figure, error) {
	samples := make([]pair, len(teams))
	rates := make([][2]bench.Figure, len(teams))
	for round := range 1 + s.rounds(5, 1) {
		for turn := range teams {
			// Every other round goes backwards.
			i := []int{turn, len(teams) - 1 - turn}[round%2]
			team := teams[i]
			share := w.share(len(team))
			all := func(action string) func() error {
				return func() error { return instruct(team, order{action, w.name, share.blocks}) }
			}
			if round == 1 {
				samples[i] = pair{}
			}
			err := steps(all(prepare), timed(&samples[i].store, all(storeRepeatedly)), all(prepare), timed(&samples[i].load, all(loadRepeatedly)), all(check))
			if err != nil {
				return nil, err
			}
			size := share.bytes() * int64(len(team)) * repeats
			rates[i] = [2]bench.Figure{samples[i].store.Rates(size), samples[i].load.Rates(size)}
		}
	}
	return rates, nil
}

func instruct(team []*clientProcess, o order) error {
	var group errgroup.Group
	for _, c := range team {
		group.Go(func() error { return c.call(o) })
	}
	return group.Wait()
}

// child returns this program with other arguments, set to die with this process.
func (s *suite) child(args ...string) *exec.Cmd {
	cmd := bench.Child(s.ctx, s.Progress, s.Command, args...)
	// The user's own server settings must not point this one at a real cache.
	cmd.Env = append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "TELPHER_") }), "TELPHER_LOG=warn")
	return cmd
}

// withServer runs use while a server with only an arena is up. Its settings are environment variables.
func (s *suite) withServer(ramBytes int64, settings []string, use func(socket string) error) error {
	// Not under Dir, whose path may be too long for a socket.
	dir, err := os.MkdirTemp("", "telpher-socket")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "socket")
	cmd := s.child("serve", "--socket", socket, "--ram", strconv.FormatInt(ramBytes, 10)+"B")
	cmd.Env = append(cmd.Env, settings...)
	if err := cmd.Start(); err != nil {
		return err
	}
	if err = s.awaitServer(socket); err == nil {
		err = use(socket)
	}
	return errors.Join(err, cmd.Process.Signal(syscall.SIGTERM), cmd.Wait())
}

func (s *suite) awaitServer(socket string) error {
	ctx, cancel := context.WithTimeout(s.ctx, serverStartTimeout)
	defer cancel()
	for {
		cache, err := kvcache.Open(ctx, kvcache.Options{Server: socket})
		if err == nil {
			return cache.Close(ctx)
		} else if ctx.Err() != nil {
			return err
		}
		time.Sleep(10 * time.Millisecond)
	}
}
