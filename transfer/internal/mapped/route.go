package mapped

import (
	"cmp"
	"slices"

	"github.com/telpher-io/telpher/transfer/internal/memory"
)

// A place is what decides how an area's bytes can be moved.
type place struct {
	// device is empty for host memory and files, and driver also unless the memory is pinned.
	device, driver string
	file           bool
}

func placeOf(a *memory.Area) place {
	return place{device: a.DeviceName(), driver: a.Memory.Device().Info().Driver, file: a.File != nil}
}

type route struct{ local, remote place }

// placesOf returns the areas' distinct places, and each area's index among them.
func placesOf(areas []*memory.Area) (places []place, indexes []int) {
	indexes = make([]int, len(areas))
	for i, area := range areas {
		p := placeOf(area)
		if indexes[i] = slices.Index(places, p); indexes[i] < 0 {
			places, indexes[i] = append(places, p), len(places)
		}
	}
	return places, indexes
}

// byRoute sorts the pieces by their route. Nearly every list has only one.
func (l *list) byRoute() map[route]*list {
	locals, localIndex := placesOf(l.locals)
	remotes, remoteIndex := placesOf(l.remotes)
	if len(locals) == 1 && len(remotes) == 1 {
		return map[route]*list{{locals[0], remotes[0]}: l}
	}
	sorted := make([]list, len(locals)*len(remotes))
	for _, piece := range l.pieces {
		to := &sorted[localIndex[piece.Local]*len(remotes)+remoteIndex[piece.Remote]]
		to.pieces, to.bytes = append(to.pieces, piece), to.bytes+piece.Size
	}
	routes := map[route]*list{}
	for i := range sorted {
		if some := &sorted[i]; some.bytes > 0 {
			some.locals, some.remotes = l.locals, l.remotes
			routes[route{locals[i/len(remotes)], remotes[i%len(remotes)]}] = some
		}
	}
	return routes
}

// Between pinned and device memory, pieces smaller than this cost the link less through a stage than with a DMA each.
const minDMABytes = 64 << 10

func (c *copier) newPart(r route, l *list, reused bool) (part, error) {
	name := cmp.Or(r.local.device, r.remote.device)
	if name == "" {
		if r.local.file && r.remote.file {
			return newStaged(c.engine, r, l), nil
		}
		return c.newOnCPU(r, l), nil
	}
	rig, err := c.engine.Rig(name)
	if err != nil {
		return nil, err
	}
	few, oneGPU := len(l.pieces) <= memory.FewSpans, r.local.device == r.remote.device && rig.HasKernels()
	switch onDevices := r.local.device != "" && r.remote.device != ""; {
	case r.local.driver != r.remote.driver:
		return newStaged(c.engine, r, l), nil
	case oneGPU && len(l.pieces) > 1 && l.bytes <= rig.Device().Info().MemoryBytes:
		// Only a list that repeats itself is longer, and one launch of it could not be cancelled.
		return newByKernel(rig, l, reused)
	case oneGPU:
		return &byDriver{rig, l, memory.WithinGPUStepBytes}, nil
	case onDevices || few || !rig.HasKernels() || l.bytes/int64(len(l.pieces)) >= minDMABytes:
		return &byDriver{rig, l, overBusStepBytes}, nil
	}
	return newStaged(c.engine, r, l), nil
}
