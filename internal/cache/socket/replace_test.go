package socket

import (
	"encoding/gob"
	"fmt"
	"testing"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestOneServerIsLeftWhenTheOldOneAnswersLate(t *testing.T) {
	for _, beforeGivingUp := range []bool{false, true} {
		t.Run(fmt.Sprint(beforeGivingUp), func(t *testing.T) {
			pair := socketPair(t)
			conn, old := pair[0], pair[1]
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
