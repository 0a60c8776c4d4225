package ucx

import (
	"bytes"
	"errors"
	"testing"

	"github.com/telpher-io/telpher/internal/testutil"
	"github.com/telpher-io/telpher/transfer"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
)

func TestScatteredPagesShareMessages(t *testing.T) {
	const page, count = 4096, 1500
	r, target := withTargetProcess(t)
	copy(r.local.Bytes(), testutil.RandomBytes(1, page*count))
	scattered := r.key.Span(page, page).Strided(count, 2*page)
	testutil.Check(t, r.Put(t.Context(), r.local.Span(0, page*count), scattered, transfer.PostOptions{}).Wait(t.Context()))
	testutil.Check(t, r.Get(t.Context(), r.local.Span(page*count, page*count), scattered, transfer.PostOptions{}).Wait(t.Context()))
	testutil.WantBytes(t, r.local.Bytes()[page*count:][:page*count], r.local.Bytes()[:page*count])
	testutil.WantBytes(t, target.memory[2*page:][:2*page], append(make([]byte, page), r.local.Bytes()[page:][:page]...))
	driver, packs := r.initiator.link.driver, make(chan uint32)
	driver.post(func() { packs <- driver.session.lastPack })
	testutil.Equal(t, "packs", <-packs, (count/15+putMessages-1)/putMessages+count/15)
}

func TestAPackIsAnsweredOnceAllItsMessagesHaveCome(t *testing.T) {
	u := unpacker{begun: map[uint32]progress{}}
	for i, step := range []struct {
		number      uint32
		messages    byte
		err, answer error
		whole       bool
	}{
		{1, 3, nil, nil, false}, {2, 2, nil, nil, false}, {1, 3, fault.ErrStale, nil, false}, {3, 1, nil, nil, true},
		{2, 2, nil, nil, true}, {1, 3, nil, fault.ErrStale, true},
	} {
		if whole, err := u.count(step.number, step.messages, step.err); whole != step.whole || !errors.Is(err, step.answer) {
			t.Errorf("step %d: whole is %v, with %v", i, whole, err)
		}
	}
	for number := range uint32(maxPacks + 1) {
		whole, _ := u.count(number, 2, nil)
		testutil.Equal(t, "refused", whole, number == maxPacks)
	}
}

func TestATargetRefusesBadPacks(t *testing.T) {
	content := bytes.Repeat([]byte{7}, 2*packBytes)
	u := unpacker{area: func(id uint64) *memory.Area {
		if id > uint64(memory.Read|memory.Write) {
			return nil
		}
		return memory.NewArea(memory.Description{ID: id, Size: int64(len(content)), Access: memory.Access(id)}, memory.Backing{Bytes: content})
	}}
	const put, get, readable, both = 0, 1, 1, 3
	for name, c := range map[string]struct {
		direction, count uint16
		region, offset   uint64
		size             uint32
		want             error
	}{
		"unknown direction": {2, 1, both, 0, 8, fault.ErrInvalid},
		"missing pieces":    {get, 2, both, 0, 8, fault.ErrInvalid},
		"missing bytes":     {put, 1, both, 0, 9, fault.ErrInvalid},
		"too long":          {get, 1, both, 0, packBytes, fault.ErrInvalid},
		"past the end":      {put, 1, both, 2*packBytes - 7, 8, fault.ErrInvalid},
		"read-only":         {put, 1, readable, 0, 8, fault.ErrDenied},
		"no such region":    {get, 1, 4, 0, 8, fault.ErrStale},
	} {
		message := order.AppendUint16(order.AppendUint16(make([]byte, 4), c.direction), c.count)
		message = order.AppendUint32(order.AppendUint64(order.AppendUint64(message, c.region), c.offset), c.size)
		testutil.WantErrorOf(t, name, testutil.ErrOf(u.carryOut(append(message, "12345678"...), make([]byte, answerHeadBytes, packBytes))), c.want)
	}
	wantAll(t, "the region", content, 7)
}
