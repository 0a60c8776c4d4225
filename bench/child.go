package bench

import (
	"context"
	"io"
	"os/exec"
	"syscall"
)

// Child returns a command that logs to log, and dies with this process.
func Child(ctx context.Context, log io.Writer, program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, program, args...)
	cmd.Stderr, cmd.SysProcAttr = log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}
