package spanmover

import (
	"errors"

	"github.com/telpher-io/telpher/device"
)

// A batch is the plan for one launch and one batch of copies, for any number
// of jobs.
type batch struct {
	tuning
	packer *packer // nil where the driver has no kernels

	shares []share
	// The bus is crossed between each host[i] and near[i], a span or scratch.
	host, near []device.Memory
	bytes      int64
}

func (b *batch) reset() {
	clear(b.host)
	clear(b.near)
	b.host, b.near, b.bytes = b.host[:0], b.near[:0], 0
	if b.packer != nil {
		b.packer.reset()
	}
}

func (b *batch) full() bool {
	return b.bytes == b.slotBytes || len(b.host) == b.slotPieces || len(b.shares) == b.slotPieces ||
		b.packer != nil && b.packer.full()
}

// take plans the job's next bytes, until the job ends or the batch is full.
func (b *batch) take(j *job) error {
	for j.leftBytes > 0 && !b.full() {
		_, room := j.host.piece()
		near, err := b.takeNear(j, min(room, b.slotBytes-b.bytes))
		host, hostErr := j.host.take(near.Size())
		if err != nil || hostErr != nil {
			return errors.Join(err, hostErr)
		}
		b.host, b.near = append(b.host, host), append(b.near, near)
		b.bytes += near.Size()
		j.leftBytes -= near.Size()
	}
	return nil
}

// takeNear returns the device's side of one copy of at most limit bytes.
func (b *batch) takeNear(j *job, limit int64) (device.Memory, error) {
	span, left := j.near.piece()
	if b.packer != nil && !j.Direct && span.Size() < b.directBytes {
		return b.packer.take(&j.near, j.host.address(), limit)
	}
	return j.near.take(min(left, limit))
}
