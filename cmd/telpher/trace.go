package main

import (
	"context"
	"fmt"

	"github.com/telpher-io/telpher/cmd/telpher/internal/trace"
	"github.com/telpher-io/telpher/internal/userpath"
)

// readTrace gives up when ctx ends, since a pipe or a terminal may never answer.
func readTrace(ctx context.Context, name string) ([]trace.Request, error) {
	path, err := userpath.Expand(name)
	if name == trace.StandardInput {
		path = name
	} else if err != nil {
		return nil, usagef("reading the trace: %q is not a path: %w", name, err)
	}
	var requests []trace.Request
	done := make(chan error, 1)
	go func() {
		var err error
		requests, err = trace.Read(path)
		done <- err
	}()
	select {
	case err := <-done:
		return requests, err
	case <-ctx.Done():
		return nil, fmt.Errorf("reading the trace: %w", context.Cause(ctx))
	}
}
