package partmover

import (
	"bytes"
	"testing"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/internal/testutil/devicetest"
)

// With the second queue held, the first piece goes, and the third waits though its queue is free.
func TestPiecesTakeTurns(t *testing.T) {
	const piece = 8192
	r := newRig(t, devicetest.Open(t, "host"), tiny, 4*piece)
	r.wipe()
	r.resources.pieceBytes = piece
	bus, f, target := r.stores.bus, &flight{}, r.pinned.Bytes()
	release := devicetest.Hold(t, bus.queues[1])
	cut := func(m device.Memory) []device.Memory {
		return []device.Memory{testutil.Must(m.Slice(0, 100))(t), testutil.Must(m.Slice(100, 4*piece-100))(t)}
	}
	bus.carry(f, cut(r.pinned), cut(r.local))
	for bytes.Count(target, []byte{poison}) < piece {
		time.Sleep(time.Millisecond)
	}
	time.Sleep(20 * time.Millisecond)
	testutil.Equal(t, "bytes past the hold", bytes.Count(target, []byte{poison}), piece)
	release()
	testutil.Check(t, f.wait())
	testutil.WantBytes(t, target, r.want)
}
