package main

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/alecthomas/kong"

	"github.com/telpher-io/telpher/cmd/telpher/internal/launch"
)

// ensureCommand is how a connector gets a server that outlives its engine. Its output is lines of JSON for the
// engine's log, and then the server's process, or 0. The server counts as used until a line of input, or its end.
type ensureCommand struct {
	Serve   serveCommand `embed:""`
	Restart bool         `help:"Leave a server that runs as it is."`
}

func (c *ensureCommand) Run(ctx context.Context, parsed *kong.Context) error {
	settings, err := launch.OwnSettings(parsed.Flags(), parsed.Args)
	if err != nil {
		return err
	}
	s := launch.Server{Settings: settings, Shareable: true, Stricter: stricterLimits, Restarts: c.Restart, ShutdownTimeout: c.Serve.ShutdownTimeout}
	if s.Socket, err = filepath.Abs(c.Serve.Socket); err != nil {
		return err
	}
	s.Output, s.Log = launch.LogPath(s.Socket), slog.New(slog.NewJSONHandler(os.Stdout, nil))
	if err := s.Start(ctx); err != nil {
		return err
	}
	defer s.Leave()
	if _, err := fmt.Println(s.PID); err != nil {
		return err
	}
	_ = os.Stdout.Close()
	_, _ = os.Stdin.Read(make([]byte, 1)) // An engine that has ended says nothing.
	return nil
}
