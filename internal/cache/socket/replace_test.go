package socket

import (
	"encoding/gob"
	"fmt"
	"net"
	"path/filepath"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestOneServerIsLeftWhenTheOldOneAnswersLate(t *testing.T) {
	for _, beforeGivingUp := range []bool{false, true} {
		t.Run(fmt.Sprint(beforeGivingUp), func(t *testing.T) {
			address := &net.UnixAddr{Net: "unix", Name: filepath.Join(t.TempDir(), "s")}
			listener := testutil.Must(net.ListenUnix("unix", address))(t)
			defer listener.Close()
			conn := testutil.Must(net.DialUnix("unix", nil, address))(t)
			defer conn.Close()
			old := testutil.Must(listener.Accept())(t)
			defer old.Close()
			testutil.Check(t, conn.SetReadDeadline(time.Now()))
			if beforeGivingUp {
				testutil.Check(t, gob.NewEncoder(old).Encode(true))
			}

			err := (&Takeover{conn: conn, in: gob.NewDecoder(conn), out: gob.NewEncoder(conn)}).askToGiveWay()
			oldExits := beforeGivingUp || gob.NewEncoder(old).Encode(true) == nil
			testutil.Equal(t, "the new server goes on", err == nil, oldExits)
			testutil.Equal(t, "the old server exits", oldExits, beforeGivingUp)
		})
	}
}
