package kvcache

import (
	"context"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/cache/proto"
)

// WaitLayer makes later work on the queue wait until every tensor of this layer and the earlier
// ones has been written for all of a load's chunks, or has failed: the job's results say which.
// A layer beyond the layout's last stands for the last.
//
// It returns once that writing is queued on the device, which may be long before it has run. If ctx
// ends first, it returns the cause, the queue waits for nothing, and the job goes on.
// Without [JobOptions.ByLayer] the queue waits for all layers. A CUDA graph cannot capture the wait.
func (j *Job) WaitLayer(ctx context.Context, queue *device.Queue, layer int) error {
	switch {
	case j.zero():
		return errNoJob
	case j.store:
		return proto.Invalidf("WaitLayer is for loads, and this is a store")
	case layer < 0:
		return proto.Invalidf("layer %d", layer)
	case queue.Device().Info().Driver != j.worker.port.device.Info().Driver:
		return proto.Invalidf("a queue of %q, for a load on %s", queue.Device().Info().Name, j.worker.port.device.Info().Name)
	}
	return j.progress.WaitLayer(ctx, queue, layer)
}
