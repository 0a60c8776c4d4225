package poolbench

import (
	"strings"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// crowded puts its slots 1,000 bytes apart, whatever their size.
type crowded struct{}

func (crowded) alloc(int, int64) error   { return nil }
func (crowded) free(int) error           { return nil }
func (crowded) address(slot int) uintptr { return uintptr(1000 * (slot + 1)) }

func TestOverlappingBlocksFailTheRun(t *testing.T) {
	r := &runner{ctx: t.Context(), patience: time.Minute}
	testutil.Must(r.measure(crowded{}, churn(50, 100, 1000)))(t)
	if _, err := r.measure(crowded{}, churn(50, 100, 2000)); err == nil || !strings.Contains(err.Error(), "overlaps") {
		t.Errorf("got %v", err)
	}
}

func TestRandomMixKeepsItsBoundsAndThePoolStaysClose(t *testing.T) {
	dev := devicetest.Open(t, "host")
	r := &runner{ctx: t.Context(), device: dev, queue: testutil.Must(dev.NewQueue(device.QueueOptions{}))(t), patience: time.Minute}
	s, peakLive := randomMix(20_000, 64*mebibyte, maxLiveBytes)
	if len(s.steps) != 40_000 || peakLive >= maxLiveBytes || peakLive < maxLiveBytes-64*mebibyte {
		t.Errorf("%d steps, with up to %d bytes live", len(s.steps), peakLive)
	}
	// One queue and fixed steps: the layout is the same in every run.
	if reserved := testutil.Must(r.ours(device.Local, s))(t).reservedBytes; reserved < peakLive || reserved > peakLive*5/4 {
		t.Errorf("%d bytes reserved for %d live", reserved, peakLive)
	}
}
