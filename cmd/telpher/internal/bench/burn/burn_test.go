package burn

import (
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/devicetest"
)

func TestCheckSeesEveryLaunch(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		if dev.Info().Driver == "opencl" {
			t.Skip("the kernel has no OpenCL form")
		}
		b, queue := devicetest.Must(New(dev))(t), devicetest.Must(dev.NewQueue(device.QueueOptions{}))(t)
		for range 3 {
			devicetest.Check(t, b.Launch(queue))
		}
		devicetest.Check(t, b.Check(t.Context(), queue))
		b.launches.Add(1)
		if b.Check(t.Context(), queue) == nil {
			t.Error("Check missed a launch that never ran")
		}
		devicetest.Check(t, b.Close())
		devicetest.Check(t, b.Close())
	})
}
