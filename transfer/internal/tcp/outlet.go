package tcp

import (
	"bytes"
	"context"
	"errors"
	"runtime/debug"
	"slices"
	"time"

	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// An outlet sends batches of frames. A batch is bytes of its own, and then
// perhaps one payload that it has borrowed from registered memory or a stage.
type outlet struct {
	transport *Transport
	socket    *half
	sealer    *sealer // nil in cleartext

	own     []byte
	vectors [][]byte // a place for own, then the borrowed payload
	stage   *memory.Stage
	probed  byte // keeps probe's reads from being compiled away

	check checker

	started bool
	unsent  [][]byte
	records [][]byte // sealed and unsent
	record  [1][]byte
}

// borrows reports whether the batch still needs the memory of the last spans loaded.
func (o *outlet) borrows() bool { return len(o.vectors) > 1 }

// load adds the spans' bytes to the batch, which then has to be sent if it borrows.
func (o *outlet) load(ctx context.Context, spans []memory.Span, size int64) error {
	engine := o.transport.env.Engine
	switch staged := firstStaged(spans); {
	case size <= smallPayloadBytes:
	case staged == nil:
		if crumbs(spans, size) {
			break
		}
		err := o.probe(spans)
		if err == nil {
			o.vectors = appendVectors(o.vectors, spans)
		}
		return err
	default:
		stage, err := engine.Stage(ctx, staged)
		if err != nil {
			return err
		}
		if count, _ := suited(stage, spans); count < len(spans) {
			stage.Release()
			break
		}
		if err := await(stage.Gather, spans); err != nil {
			stage.Release()
			return err
		}
		o.stage, o.vectors = stage, append(o.vectors, stage.Bytes()[:size])
		return nil
	}
	start := len(o.own)
	o.own = slices.Grow(o.own, int(size))[:start+int(size)]
	return shuttle(ctx, engine, o.own[start:], spans, gather)
}

// probe finds a mapped file that has shrunk while its frame can still be refused. A fault in mid-frame ends the connection.
func (o *outlet) probe(spans []memory.Span) (err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	for _, s := range spans {
		o.probed |= s.Area.Bytes[s.Offset+s.Size-1]
	}
	return nil
}

// keepRest replaces what is unsent with a private copy.
func (o *outlet) keepRest() (err error) {
	defer memory.CatchFault(&err, debug.SetPanicOnFault(true))
	if o.check.left > 0 {
		o.appendChecksum()
	}
	if len(o.unsent) > 0 {
		o.unsent = [][]byte{bytes.Join(o.unsent, nil)}
	}
	return nil
}

// flush sends the batch. It calls release as soon as it needs no borrowed memory, which is soon whatever the peer does.
func (o *outlet) flush(release func()) error {
	if o.borrows() {
		err := o.send(o.transport.deadline(o.stage))
		stalled := errors.Is(err, errStalled)
		if stalled {
			err = o.keepRest()
		}
		o.giveBack()
		if release(); !stalled || err != nil {
			return err
		}
	} else {
		release()
	}
	return o.send(forever)
}

func (o *outlet) giveBack() {
	clear(o.vectors[1:])
	o.vectors = o.vectors[:1]
	if o.stage != nil {
		o.stage.Release()
		o.stage = nil
	}
}

// send goes on with the batch. After errStalled it has to be called again.
func (o *outlet) send(deadline time.Time) error {
	if !o.started {
		o.started, o.vectors[0] = true, o.own
		o.unsent = advance(o.vectors, 0)
	}
	err := o.write(deadline)
	if !errors.Is(err, errStalled) {
		o.started, o.own, o.unsent, o.records = false, o.own[:0], nil, nil
		o.giveBack()
	}
	return err
}

func (o *outlet) write(deadline time.Time) (err error) {
	if o.check.left > 0 {
		if err := o.drainChecked(deadline); err != nil {
			return err
		}
	}
	if o.sealer == nil {
		return o.drain(&o.unsent, deadline)
	}
	for {
		if err := o.drain(&o.records, deadline); err != nil || len(o.unsent) == 0 {
			return err
		}
		if o.record[0], o.unsent, err = o.sealer.seal(o.unsent); err != nil {
			return err
		}
		o.records = o.record[:]
	}
}

func (o *outlet) drain(vectors *[][]byte, deadline time.Time) error {
	for len(*vectors) > 0 {
		n, err := o.socket.move(*vectors, deadline)
		if err != nil {
			return err
		}
		*vectors = advance(*vectors, n)
	}
	return nil
}
