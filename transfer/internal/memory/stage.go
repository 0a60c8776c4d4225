package memory

import (
	"context"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/spanmover"
)

const (
	// StageBytes is the size of a stage, but for those of a device that serve peers.
	StageBytes = 4 << 20
	// PeerStageBytes is the size of those.
	PeerStageBytes = 1 << 20
	// CopyStages is how many stages the local copies of one device share.
	CopyStages = 8
	// FewSpans is the most that go by copy engine alone, which needs no room on the GPU.
	FewSpans = 8

	peerStages  = 64 // of each device
	plainStages = 32 // for files, made on demand
)

// A Stage is a buffer between system calls and areas that have no Bytes. It serves one user, and one call, at a time.
type Stage struct {
	shelf  *shelf
	bytes  []byte
	rig    *Rig // nil for a stage that is not pinned
	pinned device.Memory
	move   spanmover.Move // kept for its slices
}

// A shelf holds the stages that are free.
type shelf struct{ free chan *Stage }

func plainShelf() *shelf {
	s := &shelf{free: make(chan *Stage, plainStages)}
	for range plainStages {
		s.free <- &Stage{shelf: s}
	}
	return s
}

func pinnedShelf(r *Rig, count, size int64) (*shelf, error) {
	all, err := r.device.Alloc(device.Pinned, count*size)
	if err != nil {
		return nil, err
	}
	s := &shelf{free: make(chan *Stage, count)}
	for i := range count {
		pinned, err := all.Slice(i*size, size)
		if err != nil {
			return nil, err
		}
		s.free <- &Stage{shelf: s, bytes: pinned.Bytes(), rig: r, pinned: pinned}
	}
	return s, nil
}

func (s *shelf) take(ctx context.Context) (*Stage, error) {
	stage, err := receive(ctx, s.free)
	if err == nil && stage.bytes == nil {
		stage.bytes = make([]byte, StageBytes)
	}
	return stage, err
}

// Stage waits for a free stage that suits a.
func (e *Engine) Stage(ctx context.Context, a *Area) (*Stage, error) {
	if !a.onDevice() {
		return e.fileStages.take(ctx)
	}
	r, err := e.Rig(a.DeviceName())
	if err != nil {
		return nil, err
	}
	return r.peerStages.take(ctx)
}

// Stage waits for a free stage of those that no peer can hold up.
func (r *Rig) Stage(ctx context.Context) (*Stage, error) { return r.copyStages.take(ctx) }

// Bytes returns the buffer, which is at least PeerStageBytes long.
func (s *Stage) Bytes() []byte { return s.bytes }

// Suits reports whether the stage can take spans of a. Every stage suits files and host memory.
func (s *Stage) Suits(a *Area) bool {
	return !a.onDevice() || s.rig != nil && a.DeviceName() == s.rig.device.Info().Name
}

// Gather copies the spans to the front of Bytes. It returns at once, and calls done, which
// must not block, on another goroutine. Until then spans and the stage are not the caller's.
func (s *Stage) Gather(spans []Span, done func(error)) { s.start(spanmover.ToHost, spans, done) }

// Scatter is Gather's opposite. The bytes are visible when done is called.
func (s *Stage) Scatter(spans []Span, done func(error)) { s.start(spanmover.ToDevice, spans, done) }

// Scarce reports whether fewer than half of the stages of its kind are free.
func (s *Stage) Scarce() bool { return 2*len(s.shelf.free) < cap(s.shelf.free) }

// Release gives the stage back, once.
func (s *Stage) Release() { s.shelf.free <- s }

func (s *Stage) start(direction spanmover.Direction, spans []Span, done func(error)) {
	if err := s.plan(direction, spans); err != nil {
		go done(err)
		return
	}
	if len(spans) > 0 && len(s.move.Spans) == len(spans) {
		s.rig.mover.Submit(s.move, done)
		return
	}
	go func() {
		if err := copyOnHost(s.bytes, spans, direction == spanmover.ToDevice); err != nil || len(s.move.Spans) == 0 {
			done(err)
			return
		}
		s.rig.mover.Submit(s.move, done)
	}()
}

// plan checks the spans, and sets move to those that are on the device.
func (s *Stage) plan(direction spanmover.Direction, spans []Span) error {
	s.move.Direction, s.move.Spans, s.move.Host = direction, s.move.Spans[:0], s.move.Host[:0]
	var at, extentStart, extentEnd int64
	var suited *Area
	crowded := false
	for _, span := range spans {
		if err := span.Area.CheckRange(span.Offset, span.Size); err != nil {
			return err
		}
		if span.Area != suited && !s.Suits(span.Area) {
			return fault.Invalidf("a stage that is not pinned for %s", span.Area.DeviceName())
		}
		if span.Size > int64(len(s.bytes))-at {
			return fault.Invalidf("spans of more than the %d bytes of a stage", len(s.bytes))
		}
		suited, at, crowded = span.Area, at+span.Size, crowded || span.Area.Crowded
		if !span.Area.onDevice() || span.Size == 0 {
			continue
		}
		if len(s.move.Host) == 0 || extentEnd != at-span.Size {
			s.move.Host, extentStart = append(s.move.Host, device.Memory{}), at-span.Size
		}
		extentEnd = at
		near, err := span.Area.Memory.Slice(span.Offset, span.Size)
		if err == nil {
			s.move.Host[len(s.move.Host)-1], err = s.pinned.Slice(extentStart, extentEnd-extentStart)
		}
		if err != nil {
			return err
		}
		s.move.Spans = append(s.move.Spans, near)
	}
	s.move.Direct = crowded || len(s.move.Spans) <= FewSpans
	return nil
}
