package ring

import (
	"fmt"
	"testing"
	"unsafe"

	"github.com/telpher-io/telpher/internal/testutil/record"
)

// The structs are in api/device-header.txt. These are the bits and places that only the header's code spells.
func TestRecordOfHandlesAndCommands(t *testing.T) {
	const commands = 4
	words := make([]uint64, queueBytes(commands)/wordBytes)
	start := unsafe.Pointer(&words[0])
	q := queueAt(start, commands)
	lines := []string{fmt.Sprintf("handle 0x0007000000001000 in state 0x00070108 has status %d", judge(0x0007000000001000, 0x00070108))}
	for _, ticket := range []uint64{1, 6} {
		q.write(ticket, command{op: opWrite, bytes: 4, index: 0x01020304, offset: 0x0506, amount: 0x0708090a0b0c0d0e})
		at, _ := q.place(ticket)
		lines = append(lines, fmt.Sprintf("ticket %d of a ring of 4 is at %d: %016x", ticket, uintptr(unsafe.Pointer(at))-uintptr(start), *(*[4]uint64)(unsafe.Pointer(at))))
		for _, length := range []uint64{1, pocketBytes} {
			place := uintptr(unsafe.Pointer(&q.pocket(ticket, length)[0])) - uintptr(start)
			lines = append(lines, fmt.Sprintf("ticket %d of a ring of 4 leaves %d bytes at %d", ticket, length, place))
		}
	}
	record.Check(t, "wire/ring.txt", lines)
}
