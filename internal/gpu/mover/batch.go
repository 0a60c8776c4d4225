package mover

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
	// The bus is crossed between each host[i] and near[i], a page or scratch.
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
		host, err := j.at.host(&j.move)
		if err != nil {
			return err
		}
		near, err := b.takeNear(j, host.Address(), min(host.Size(), b.slotBytes-b.bytes))
		host, hostErr := host.Slice(0, near.Size())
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
func (b *batch) takeNear(j *job, hostAddress uintptr, limit int64) (device.Memory, error) {
	t, offset, size := j.at.page(&j.move)
	if b.packer != nil && !j.move.Direct && t.PageBytes < b.directBytes {
		return b.packer.take(j, hostAddress, limit)
	}
	size = min(size, limit)
	j.at.advance(&j.move, size)
	return t.Memory.Slice(offset, size)
}
