package main

import (
	"os"
	"strings"
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestMain(m *testing.M) {
	if os.Getenv(decodeVariable) != "" {
		main()
		return
	}
	m.Run()
}

func TestTheHandoffOnEveryDriver(t *testing.T) {
	paths := map[string]string{"host": "shm", "cuda": "cuda-ipc", "opencl": "tcp"}
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		var out strings.Builder
		testutil.Check(t, run(dev.Info().Name, &out, prefill))
		want := "prefill: put 32 blocks of 4 layers on " + dev.Info().Name + " over " + paths[dev.Info().Driver] +
			"\ndecode: prompt 1 arrived, and all 8 MiB are right\n"
		if out.String() != want {
			t.Errorf("got %q, want %q", out.String(), want)
		}
	})
}
