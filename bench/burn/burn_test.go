package burn

import (
	"testing"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

func TestCheckSeesEveryLaunch(t *testing.T) {
	devicetest.Each(t, func(t *testing.T, dev *device.Device) {
		if can := (*gpu.Device)(dev).Can(); !can.PTXKernels && !can.GoKernels {
			t.Skip("the kernel has no OpenCL form")
		}
		b, queue := testutil.Must(New(dev))(t), testutil.Must(dev.NewQueue(device.QueueOptions{}))(t)
		for range 3 {
			testutil.Check(t, b.Launch(queue))
		}
		testutil.Check(t, b.Check(t.Context(), queue))
		b.launches.Add(1)
		if b.Check(t.Context(), queue) == nil {
			t.Error("Check missed a launch that never ran")
		}
		testutil.Check(t, b.Close())
		testutil.Check(t, b.Close())
	})
}
