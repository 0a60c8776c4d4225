package testutil

import (
	"context"
	"net"
	"os/exec"
	"strings"
	"testing"
	"time"
)

func TestACutHostIsSilentUntilItIsMended(t *testing.T) {
	hosts := NewHosts(t, 3)
	var listener net.Listener
	Check(t, hosts[0].Do(func() (err error) {
		listener, err = net.Listen("tcp", hosts[0].IP+":0")
		return err
	}))
	defer listener.Close()
	dial := func(from *Host, patience time.Duration) error {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		defer cancel()
		conn, err := from.DialContext(ctx, "tcp", listener.Addr().String())
		if err == nil {
			conn.Close()
		}
		return err
	}
	Check(t, dial(hosts[1], time.Minute))
	hosts[1].Cut(t)
	if dial(hosts[1], 200*time.Millisecond) == nil {
		t.Error("a host that is cut off connected")
	}
	Check(t, dial(hosts[2], time.Minute))
	hosts[1].Mend(t)
	Check(t, dial(hosts[1], time.Minute))
}

func TestAProcessRunsOnItsHost(t *testing.T) {
	host := NewHosts(t, 1)[0]
	out := Must(host.Enter(exec.Command("ip", "-brief", "address")).Output())(t)
	if !strings.Contains(string(out), host.IP+"/24") {
		t.Errorf("the process does not have the address %s:\n%s", host.IP, out)
	}
}
