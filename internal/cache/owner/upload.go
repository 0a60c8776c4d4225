package owner

import (
	"errors"
	"fmt"
	"time"

	"github.com/telpher-io/telpher/internal/cache/proto"
)

// queueUploads sends a part that has just been stored to every backend that is not read-only.
func (o *Owner) queueUploads(e *entry, r *resident, from origin) {
	for _, b := range o.backends {
		if b.writer != nil {
			o.queueWrite(b.writer, e, r, from)
		}
	}
}

// retryUploads queues again those of an entry's uploads that were dropped or failed.
func (o *Owner) retryUploads(e *entry, from origin) {
	for r := e.residents; r != nil; r = r.next {
		for _, b := range o.backends {
			if w := b.writer; w != nil && r.owed&w.bit() != 0 && r.writeIn(w.slot) == nil && b.takesWrites() {
				o.queueWrite(w, e, r, from)
			}
		}
	}
}

// startUploads starts a backend's queued writes, in order, as far as its threads go.
func (o *Owner) startUploads(b *backend) {
	if b.writer == nil || b.writer.pending == 0 {
		return
	}
	if refusal := b.refusal(); refusal != nil {
		for w := b.writer.next(); w != nil; w = b.writer.next() {
			o.finishUpload(w, refusal)
		}
	}
	for b.writer.promote(); b.writings < o.config.Threads; b.writer.promote() {
		w := b.writer.protected.head()
		if w == nil {
			return
		}
		w.place.leave()
		w.resident.pins++
		b.writings++
		part := w.entry.part(w.resident.rank)
		o.spawn(func() { o.runUpload(b, w, part) })
	}
}

// runUpload does the I/O, without the mutex.
func (o *Owner) runUpload(b *backend, w *write, part proto.Part) {
	r, began := w.resident, time.Now()
	watch := o.watchLane(o.life, &b.lane, r.bytes, func(cause error) {
		o.stopUploading(b, w, cause)
		r.setWrite(w.writer.slot, w) // Nothing else is to write this part meanwhile.
		o.judgeBackend(b, cause)
	})
	err := b.Write(watch.ctx, w.header(part), o.memory(r, watch))

	o.mu.Lock()
	defer o.unlock()
	if watch.finish() {
		if err != nil {
			err = fmt.Errorf("%s: %w", b.name, err)
		} else {
			b.stats.WrittenBytes += r.bytes
			o.config.Observe(Stage(b.kind.String())+"_"+StageWrite, time.Since(began))
		}
		o.stopUploading(b, w, err)
	}
	r.setWrite(w.writer.slot, nil)
	o.unpin(r)
}

func (o *Owner) stopUploading(b *backend, w *write, err error) {
	b.writings--
	if err == nil {
		b.writeFailures = 0
	} else if !errors.Is(err, proto.ErrDropped) {
		b.writeFailures++
		b.writeFailure, b.writesResume = err, time.Now().Add(o.config.retryPause())
	}
	o.finishUpload(w, err)
}

func (o *Owner) finishUpload(w *write, err error) {
	if w.resident.owed &^= w.writer.bit(); err != nil {
		w.resident.owed |= w.writer.bit()
	}
	o.finishWrite(w, err)
}
