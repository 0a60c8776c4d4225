package main

import (
	"compress/gzip"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestSIGTERMEndsTheReadingOfATrace(t *testing.T) {
	unfinished := `{"hash_ids": [` + strings.Repeat("1, ", 1<<20)
	for _, command := range []string{"plan", "replay"} {
		for _, form := range []string{"plain", "gzip"} {
			path := filepath.Join(t.TempDir(), "pipe")
			testutil.Check(t, syscall.Mkfifo(path, 0o600))
			status := make(chan int)
			go func() { status <- run([]string{command, path}) }()
			// This returns once the command has opened the other end, and so handles signals.
			pipe := testutil.Must(os.OpenFile(path, os.O_WRONLY, 0))(t)
			defer pipe.Close()
			if form == "gzip" {
				packer := gzip.NewWriter(pipe)
				testutil.Must(io.WriteString(packer, unfinished))(t)
				testutil.Check(t, packer.Flush())
			} else {
				testutil.Must(pipe.WriteString(unfinished))(t)
			}
			testutil.Check(t, syscall.Kill(os.Getpid(), syscall.SIGTERM))
			testutil.Equal(t, command+"'s exit status, on "+form, <-status, exitFailed)
		}
	}
}
