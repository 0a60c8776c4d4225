package transfertest

import (
	"context"
	"time"

	"github.com/telpher-io/telpher/transfer"
)

// failedPutsAreFenced leaves a failed put in a stopped target's sockets, and has a small one race it there.
func failedPutsAreFenced(r *rig) {
	const size, stride = 4 << 20, 64 << 10
	for name, closed := range map[string]bool{"of an open endpoint": false, "of a closed endpoint": true} {
		r.run(name, func(r *rig) {
			failing, remote := r.pair(size)
			marks, back := r.here.create(Heap, 8*size/stride, transfer.LocalOnly, 3), r.here.create(Heap, 8*size/stride, transfer.LocalOnly, 4)
			other, marked := r.connect(r.there.address, transfer.TCP), remote.Span(stride-8, 8).Strided(size/stride, stride)
			for range 3 { // so that the sockets' buffers grow
				r.check(r.put(failing.all(), remote.all()))
			}
			r.check(other.Put(r.ctx, marks.all(), marked, quietly).Wait(r.ctx))

			r.there.stop()
			r.fails(r.endpoint.Put(r.briefly(), failing.all(), remote.all(), quietly).Wait(r.ctx), nil, context.DeadlineExceeded)
			if closed {
				r.check(r.endpoint.Close())
			}
			later := other.Put(r.ctx, marks.all(), marked, quietly)
			time.Sleep(brief / 5)
			r.there.resume()
			r.check(later.Wait(r.ctx))
			time.Sleep(brief)
			r.check(other.Get(r.ctx, back.all(), marked, quietly).Wait(r.ctx))
			back.holds(3)
		})
	}
}
