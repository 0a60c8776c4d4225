package control

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

const pausedRole = "TELPHER_TEST_PAUSED_LISTENER"

func TestOwnPauseIsNotThePeersSilence(t *testing.T) {
	t.Parallel()
	const silence = 3 * time.Second
	identity := testutil.OrPanic(NewIdentity("a test's secret"))
	if os.Getenv(pausedRole) != "" {
		l := testutil.OrPanic(Listen("127.0.0.1:0", Config{Identity: identity, Silence: silence, Handler: echo}))
		defer l.Close()
		fmt.Println(l.Addr())
		testutil.OrPanic(io.Copy(io.Discard, os.Stdin))
		return
	}
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), pausedRole+"=1")
	stdin, stdout := testutil.OrPanic(child.StdinPipe()), testutil.OrPanic(child.StdoutPipe())
	testutil.Check(t, child.Start())
	defer stdin.Close()
	t.Cleanup(func() { _ = child.Wait() })
	address := strings.TrimSpace(testutil.OrPanic(bufio.NewReader(stdout).ReadString('\n')))
	conn := testutil.OrPanic(Dial(t.Context(), address, identity.Credentials, Config{Silence: time.Hour}))
	defer conn.Close()
	for signal, then := range []time.Duration{2 * silence, silence / 2} {
		testutil.Check(t, child.Process.Signal([]os.Signal{syscall.SIGSTOP, syscall.SIGCONT}[signal]))
		time.Sleep(then)
	}
	wantEcho(t, conn, []byte("still connected"))
}
