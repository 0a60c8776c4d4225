package main

import (
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestTheExampleOnEveryDriver(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		var out strings.Builder
		testutil.Check(t, run(t.Context(), &out, []string{dev.Info().Name, "host:1"}))
		if want := "[1 1 101 101 101 101 1 1] after migrating 16 bytes\n"; out.String() != want {
			t.Errorf("got %q, want %q", out.String(), want)
		}
	})
}
