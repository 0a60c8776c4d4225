package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
	"github.com/telpher-io/telpher/internal/cache/drive"
	"github.com/telpher-io/telpher/internal/cache/vfs"
	"github.com/telpher-io/telpher/internal/logging"
)

// exitNotFound is a shell's status for a command that cannot be run.
const exitNotFound = 127

type runCommand struct {
	Serve   serveCommand `embed:""`
	Server  string       `path:"file" placeholder:"SOCKET" help:"Use a server that is run elsewhere, and start none."`
	Command []string     `arg:"" optional:"" help:"After --, the engine's command, such as: vllm serve MODEL."`
}

// An exitStatus ends the program without a further word.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// relaxSocket makes --socket optional in the commands that borrow the flags of serve.
func relaxSocket(parser *kong.Kong) error {
	for _, command := range parser.Model.Children {
		for _, flag := range command.Flags {
			if help, borrows := socketHelp[command.Name]; borrows && flag.Name == "socket" {
				flag.Required, flag.Help = false, help
			}
		}
	}
	return nil
}

var socketHelp = map[string]string{
	"run":    "Unix socket for the server. Default: one in /tmp/telpher-$UID, which engines with the same directories share.",
	"doctor": "Socket of a running server to ask.",
}

func (c *runCommand) Run(ctx context.Context, parsed *kong.Context) error {
	signals := launch.Signals()
	log, err := logging.FromEnv(slog.LevelInfo)
	if err != nil {
		return usageError{err}
	}
	if len(c.Command) == 0 {
		return usagef("give the engine's command after --, as in: telpher run --dir DIR -- vllm serve MODEL")
	}
	engine, err := launch.Recognize(c.Command)
	if err != nil {
		return usageError{err}
	}
	server, err := c.server(parsed, log)
	if err != nil {
		return err
	}
	command, err := engine.Connect(c.Command, server.Socket)
	if err != nil {
		return usageError{err}
	}
	if _, err := exec.LookPath(command[0]); err != nil {
		fmt.Fprintf(os.Stderr, "telpher: %v\n", err)
		return exitStatus(exitNotFound)
	}
	if c.Server == "" {
		defer server.Stop(signals)
		var failure launch.Failure
		if err := server.Start(ctx); ctx.Err() != nil {
			return exitStatus(launch.SignalStatus(endingSignal(signals)))
		} else if errors.As(err, &failure) {
			c.Serve.nameHolders()
			return exitStatus(max(failure.Status, exitFailed))
		} else if err != nil {
			return err
		}
		// ctx ends with a signal to stop, after which a server's end is no fault.
		keeping, stop := context.WithCancel(ctx)
		var keeper sync.WaitGroup
		keeper.Go(func() { server.Keep(keeping) })
		defer keeper.Wait()
		defer stop()
	}
	status, err := launch.Run(command, signals)
	if err == nil && status != 0 {
		return exitStatus(status)
	}
	return err
}

// nameHolders tells of the servers that have the directories.
func (c *serveCommand) nameHolders() {
	for _, dir := range c.Dir {
		folder := drive.NewFolder(vfs.OS{}, dir)
		if note, err := folder.ReadNote(); err == nil && folder.HasOwner() {
			fmt.Fprintf(os.Stderr, "telpher: another server has %s: stop it, or use it with `telpher run --server %s -- ...`\n", asText(dir), asText(note.Socket))
		}
	}
}

func endingSignal(signals <-chan os.Signal) syscall.Signal {
	for len(signals) > 0 {
		if <-signals == syscall.SIGINT {
			return syscall.SIGINT
		}
	}
	return syscall.SIGTERM
}

// server describes the one that the flags ask for.
func (c *runCommand) server(parsed *kong.Context, log *slog.Logger) (_ *launch.Server, err error) {
	end := slices.Index(parsed.Args, "--")
	if end < 0 || len(parsed.Args)-end-1 != len(c.Command) {
		return nil, usagef("put -- before the engine's command, and only flags of serve before that")
	}
	for _, step := range parsed.Path {
		if c.Server != "" && step.Flag != nil && step.Flag.Name != "server" {
			return nil, usagef("with --server, that server's own flags hold: leave out --%s", step.Flag.Name)
		}
	}
	if info, err := os.Stat(c.Serve.KeyFile); err == nil && !info.Mode().IsRegular() {
		return nil, usagef("--key-file has to be a regular file here, since a server that is restarted reads it again")
	}
	s := &launch.Server{Stricter: stricterLimits, ShutdownTimeout: c.Serve.ShutdownTimeout, Log: log}
	if s.Settings, err = launch.OwnSettings(parsed.Flags(), parsed.Args[:end]); err != nil {
		return nil, err
	} else if named := cmp.Or(c.Server, c.Serve.Socket); named != "" {
		s.Socket, err = filepath.Abs(named)
		return s, err
	}
	s.Socket, s.Shareable = s.Settings.DefaultSocket(), true
	return s, nil
}
