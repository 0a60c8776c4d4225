package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/cache/socket"
	"github.com/telpher-io/telpher/internal/cache/socket/servertest"
	"github.com/telpher-io/telpher/internal/testutil"
)

// serveAt runs `telpher serve` until stop is called. readiness returns the answer of its /readyz.
func serveAt(t *testing.T, path string) (readiness func() string, stop func()) {
	command := serveCommand{Socket: path, RAM: 1 << 20, Metrics: testutil.FreeAddress(t), ShutdownTimeout: time.Minute}
	ctx, cancel := context.WithCancel(t.Context())
	ended := make(chan error, 1)
	go func() { ended <- command.Run(ctx) }()
	stop = sync.OnceFunc(func() {
		cancel()
		testutil.Check(t, <-ended)
	})
	t.Cleanup(stop)
	readiness = func() string {
		answer, err := http.Get("http://" + command.Metrics + "/readyz")
		if err != nil {
			return err.Error()
		}
		defer answer.Body.Close()
		return answer.Status + ": " + string(testutil.Must(io.ReadAll(answer.Body))(t))
	}
	testutil.Eventually(t, "the server", func() bool { return strings.HasPrefix(readiness(), "200") })
	return readiness, stop
}

func TestAServerWhoseFolderWasRemovedLeavesItsSuccessorAlone(t *testing.T) {
	path := servertest.SocketPath(t)
	oldReadiness, stopOld := serveAt(t, path)
	// In one step, or the server could put its socket back before its lock has gone too.
	gone := filepath.Dir(path) + ".gone"
	testutil.Check(t, errors.Join(os.Rename(filepath.Dir(path), gone), os.RemoveAll(gone)))
	testutil.WantWords(t, oldReadiness(), "503 Service Unavailable", path)
	newReadiness, _ := serveAt(t, path)
	testutil.WantWords(t, oldReadiness(), "503 Service Unavailable", path)

	stopOld()
	testutil.Must(socket.Dial(t.Context(), path))(t).Close()
	testutil.WantWords(t, newReadiness(), "200 OK")
}

func TestAServerWithNoRoomForAClientIsNotReady(t *testing.T) {
	path := servertest.SocketPath(t)
	readiness, _ := serveAt(t, path)
	for range socket.MaxClients - 1 {
		client := testutil.Must(socket.Dial(t.Context(), path))(t)
		defer client.Close()
	}
	testutil.WantWords(t, readiness(), "200 OK")
	last := testutil.Must(socket.Dial(t.Context(), path))(t)
	testutil.WantWords(t, readiness(), "503 Service Unavailable", "1024 clients")
	last.Close()
	testutil.Eventually(t, "readiness", func() bool { return strings.HasPrefix(readiness(), "200") })
}
