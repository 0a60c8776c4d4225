package s3client

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/telpher-io/telpher/internal/testutil"
)

func TestAServerThatRefusesEverythingEndsAsAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		gate, sent := &throttle{window: firstWindow}, 0
		for began := time.Now(); sent == 0 || gate.strained(); time.Sleep(time.Millisecond) {
			if gate.enter(t.Context()) == nil {
				gate.leave(refused)
				sent++
			}
			if time.Since(began) > 11*time.Second {
				t.Fatal("it still counts as busy")
			}
		}
		testutil.Equal(t, "requests", sent, 6+maxPauses)
		time.Sleep(strainTime)
		for range maxWindow {
			testutil.Check(t, gate.enter(t.Context()))
			gate.leave(answered)
		}
		for range maxWindow {
			testutil.Check(t, gate.enter(t.Context()))
		}
		testutil.WantError(t, gate.enter(testutil.Within(t, time.Second)), context.DeadlineExceeded)
		testutil.Equal(t, "requests that wait", gate.waiting.Len(), 0)
	})
}
