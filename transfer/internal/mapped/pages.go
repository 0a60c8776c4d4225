package mapped

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A pagePlan is a transport.PagePlan.
type pagePlan struct {
	*memory.Pages
	gpu     string
	remotes []*memory.Area
}

// PlanPages implements transport.Indexer, for pages that are all on one GPU. Where the two sides share
// memory, each pair has to be checked for an overlap, which takes a plan of pieces.
func (c *copier) PlanPages(pages *transport.Pages) (transport.PagePlan, error) {
	remotes := mappedAreas(pages.Remotes)
	rig := c.rigOfAll(pages.Locals, remotes)
	if rig == nil || shareMemory(pages.Locals, remotes) {
		return nil, nil
	}
	var addresses []uint64
	for area, offset := range pages.Local {
		addresses = append(addresses, uint64(pages.Locals[area].Address())+uint64(offset))
	}
	localCount := len(addresses)
	for area, offset := range pages.Remote {
		addresses = append(addresses, uint64(remotes[area].Address())+uint64(offset))
	}
	onGPU, err := rig.NewPages(addresses, localCount, pages.Bytes)
	if errors.Is(err, device.ErrOutOfMemory) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	return &pagePlan{onGPU, rig.Device().Info().Name, remotes}, nil
}

// shareMemory reports whether a byte is in an area of each side.
func shareMemory(locals, remotes []*memory.Area) bool {
	byAddress := func(a, b *memory.Area) int { return cmp.Compare(a.Address(), b.Address()) }
	locals, remotes = slices.SortedFunc(slices.Values(locals), byAddress), slices.SortedFunc(slices.Values(remotes), byAddress)
	for len(locals) > 0 && len(remotes) > 0 {
		if byAddress(locals[0], remotes[0]) > 0 {
			locals, remotes = remotes, locals
		}
		if int64(remotes[0].Address()-locals[0].Address()) < locals[0].Size {
			return true
		}
		locals = locals[1:]
	}
	return false
}

func (p *pagePlan) Reaches(indices device.Memory) bool { return indices.Device().Info().Name == p.gpu }

func (p *pagePlan) Move(ctx context.Context, direction transport.Direction, sides [2]memory.Indices, count int) error {
	if err := enter(ctx, p.remotes...); err != nil {
		return err
	}
	defer leave(p.remotes...)
	return p.Copy(ctx, sides, count, direction == transport.Get)
}
